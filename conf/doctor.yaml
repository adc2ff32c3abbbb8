# Every key of a run, so that `doctor` takes the command line of the run that it clears.
defaults:
  - config
  - _self_

python: null          # examine this interpreter and its packages instead of our own
write_pins: null      # write the installed versions to this file, for preflight.pins
capture: null         # store this host's facts, without secrets, in this folder
from_capture: null    # judge the host that is stored in this folder instead of this one
