# @package _global_
# The default model, initialisation and random data of facebookresearch/dlrm, on one device.
defaults:
  - dlrm
  - _self_

seed: 123

runtime:
  devices: 1
  precision: highest

recipe:
  name: dlrm_reference
  model:
    tables: [4, 3, 2]
    rows: null
    width: 2
    bottom: [4, 3, 2]
    top: [4, 2, 1]
    bag_size: 10
  loss: mse
  init: upstream
  data:
    generator: upstream
    rows: 1
    held_out: 0
    shuffle: false

train:
  default_batch_size: 1
  optimizer: sgd
  lr: 0.01
