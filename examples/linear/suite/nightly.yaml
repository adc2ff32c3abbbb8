name: nightly
repeats: 3
cases:
  linear:
    args: [recipe=linear, runtime.precision=highest]
    steps: 20
    batch_per_device: 16
    checks: [eager, resume]
    expect: {compiles_after_warmup: 0}
