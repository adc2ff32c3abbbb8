defaults:
  - config
  - _self_

python: null          # run the job with this interpreter and its packages instead of our own
