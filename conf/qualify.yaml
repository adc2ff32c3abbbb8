# seed and the keys under runtime, preflight, watchdog and train are passed on to every case.
defaults:
  - config
  - judging
  - _self_
  - suite: null

only: []              # the cases to run. Default: all
repeats: null         # runs of each case. Default: the suite's
budget_s: null        # with a baseline: repeat until the timings are clear, within this time
costs: null           # a further run of each case reads its programs' costs. Default: if of use
python: null          # test this interpreter's torch and torch_xla instead of our own
baseline_python: null # measure the baseline now, in this environment, turn by turn
