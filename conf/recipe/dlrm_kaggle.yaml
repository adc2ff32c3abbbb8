# @package _global_
# The published Criteo Kaggle sizes and settings: 2.16 GB of tables.
defaults:
  - dlrm
  - _self_

recipe:
  name: dlrm_kaggle
  model:
    tables: [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
             27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
    rows: null
  data:
    held_out: 0.14285714285714285  # the last of seven days

train:
  optimizer: sgd
  lr: 0.1
