defaults:
  - base
  - _self_

checkpoint: null  # one checkpoint, or a run's folder or its checkpoints/ for the newest whole one
best: false       # take the one that scored best under train.eval_every, and not the newest
trust: null       # for a recipe of your own: its _target_, which may then be imported
