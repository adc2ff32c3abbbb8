# What `qualify` and `compare` share.
baseline: null        # a folder or a file: a saved baseline, or an earlier result
save_baseline: null   # write the candidate's metrics to this folder, as baseline.json
strict: false         # true: exit 8 if anything was skipped or inconclusive
