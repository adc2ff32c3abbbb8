defaults:
  - base
  - judging
  - _self_

candidate: ???        # the output folder of `qualify` or of `run`
