# @package _global_
# The Kaggle MLPs over small hashed tables. Learns the real samples in seconds.
recipe:
  _target_: recipes.dlrm.spec.DlrmSpec
  name: dlrm
  model:
    tables: 26            # a count, or a list with the rows of each table
    rows: 10007           # of each table, when `tables` is a count. Else a cap, or null
    width: 16             # of an embedding. The bottom MLP must end as wide
    bottom: [13, 512, 256, 64, 16]  # from the dense features on
    top: [512, 256, 1]    # without its input, whose width follows from the rest
    interaction: dot      # or cat
    self_interaction: false  # dot: also each vector with itself
    bag_size: 1           # the most ids that a sample has in one table
  loss: bce               # or mse
  init: streams           # streams: any rows can be made alone. upstream: its exact draws
  data:
    path: null            # Criteo files: one, a list, a glob or a folder
    generator: clicks     # without a path. clicks: a planted signal. upstream: its random data
    rows: 32000           # how many to generate
    held_out: 0.2         # the share at the end that is kept for evaluation
    shuffle: true

train:
  default_batch_size: 128
  optimizer: adagrad
  lr: 0.01
