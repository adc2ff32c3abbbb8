"""Language models: the network, its weights, how they are sharded, and the memory plan."""
