# @package _global_
# Collectives with known answers, their bandwidth, and a timed matmul on every device.
recipe:
  _target_: recipes.devices.spec.DevicesSpec
  name: devices
  matmul_size: null     # the side of the matrices. Default: 4096 on TPU, 512 on CPU
  all_reduce_mb: null   # of each device. Default: 128 on TPU, 8 on CPU
  rounds: 15            # of each timing, of which the best counts
  slow_factor: null     # a device fails at this many times the median. Default: 1.2 on TPU, 3 on CPU
  sustain_s: null       # of each load that is set against the chip's peak. Default: 1 on TPU, 0 on CPU
