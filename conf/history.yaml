defaults:
  - base
  - _self_

results: []  # output folders or baselines, oldest first. Each may be a pattern, such as 'nights/*'
