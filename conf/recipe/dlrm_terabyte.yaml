# @package _global_
# MLPerf's Criteo Terabyte sizes and settings: 96 GB of tables.
defaults:
  - dlrm
  - _self_

recipe:
  name: dlrm_terabyte
  model:
    tables: [39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346,
             10, 2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36]
    rows: null
    width: 128
    bottom: [13, 512, 256, 128]
    top: [1024, 1024, 512, 256, 1]
  data:
    rows: 512000
    held_out: 0.041666666666666664  # the last of 24 days

train:
  default_batch_size: 2048
  optimizer: sgd
  lr: 1.0
