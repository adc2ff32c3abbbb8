# @package _global_
recipe:
  _target_: planted.PlantedSpec
  name: planted
  faults: []
