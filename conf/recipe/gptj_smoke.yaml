# @package _global_
# Serves a tiny seeded model, checks its replies against eager PyTorch, and exits. No download.
defaults:
  - gptj
  - _self_

runtime:
  precision: highest

recipe:
  name: gptj_smoke
  model: null
  dtype: fp32
  slots: 4
  prefill_chunk: 16

watchdog:
  restarts: 0  # a crash is a failure here

serve:
  port: 0
  self_check: true
