# Is this TPU VM fit for work? It needs no download and no data.
name: smoke
deadline_s: 900
args: [runtime.precision=highest, watchdog.step_s=120]

cases:
  devices:
    args: [recipe=devices]
  dlrm:
    args: [recipe=dlrm, recipe.data.rows=8000, train.optimizer=sgd, train.lr=0.1]
    steps: 12
    batch_per_device: 32
    checks: [eager, resume]
    expect: &steady
      compiles_after_warmup: 0
      cpu_fallbacks: []
  resnet50:
    # Without the zero start, batch norm over so few images amplifies rounding from the first step.
    args: [recipe=resnet50, recipe.data.size=64, recipe.zero_init_residual=true, train.lr=0.01,
           train.warmup_steps=1]
    steps: 3
    batch_per_device: 4
    checks: [eager]
    parity: 1.0e-3
    expect: *steady
  gptj:
    # The recipe itself checks its tokens against eager.
    args: [recipe=gptj_smoke]
    single_host: true
    expect: *steady
