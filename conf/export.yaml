defaults:
  - base
  - _self_

checkpoint: null  # one checkpoint, or a run's folder or its checkpoints/ for the newest whole one
trust: null       # for a recipe of your own: its _target_, which may then be imported
