name: planted
cases:
  hang:
    args: [recipe=planted, "recipe.faults=[hang]", runtime.backend=eager, watchdog.step_s=2]
    steps: 6
  timed:
    args: [recipe=planted, "recipe.faults=[drift,slow,memory]", runtime.backend=eager]
    steps: 8
    repeats: 3
  traced:
    args: [recipe=planted, "recipe.faults=[recompile,fallback]", runtime.execution=lazy]
    steps: 6
    expect: {compiles_after_warmup: 0}
  all_reduce:
    args: [recipe=devices, recipe._target_=planted.WrongSumSpec, runtime.devices=2]
  slow_chip:
    args: [recipe=devices, recipe._target_=planted.SlowChipSpec, runtime.devices=2,
           recipe.rounds=2, recipe.matmul_size=64]
  mistyped:
    args: [recipe=dlrm, train.stps=3]
