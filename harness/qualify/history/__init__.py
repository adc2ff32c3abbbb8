"""Each figure over many results, and the results at which it changed."""
