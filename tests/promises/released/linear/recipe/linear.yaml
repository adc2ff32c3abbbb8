# @package _global_
recipe:
  _target_: linear_spec.LinearSpec
  name: linear
  features: 8

train:
  lr: 0.1
