defaults:
  - base
  - _self_

log: null  # a log, a bug report, a run's folder or a folder of logs. null or -: standard input
