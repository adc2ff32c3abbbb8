# Is this release as right and as fast as the last one? It needs no download and no data.
name: release
repeats: 6
deadline_s: 3600

cases:
  devices:
    args: [recipe=devices]
  dlrm: &dlrm
    args: [recipe=dlrm, runtime.execution=replay, runtime.precision=highest, train.optimizer=sgd,
           train.lr=0.1]
    steps: 100
    batch_per_device: 64
    checks: [eager, resume, onnx]
    parity: 1.0e-3
    expect: &steady
      compiles_after_warmup: 0
      cpu_fallbacks: []
  dlrm_spmd:
    <<: *dlrm
    args: [recipe=dlrm, runtime.execution=replay, runtime.precision=highest, train.optimizer=sgd,
           train.lr=0.1, runtime.mode=spmd]
    checks: [eager, resume]
  dlrm_lazy:
    <<: *dlrm
    args: [recipe=dlrm, runtime.execution=lazy, train.optimizer=sgd, train.lr=0.1]
    checks: []
  resnet50: &resnet50
    args: [recipe=resnet50, runtime.execution=replay, recipe.zero_init_residual=true]
    steps: 50
    batch_per_device: 128
    on_cpu: {args: [recipe.data.size=32], steps: 6, batch_per_device: 4}
    checks: [onnx]
    expect: *steady
  resnet50_spmd:
    <<: *resnet50
    args: [recipe=resnet50, runtime.execution=replay, recipe.zero_init_residual=true,
           runtime.mode=spmd]
    checks: []
  resnet50_lazy:
    <<: *resnet50
    args: [recipe=resnet50, runtime.execution=lazy, recipe.zero_init_residual=true]
    checks: []
  gptj:
    # Split over as many devices as its 8 heads allow.
    args: [recipe=gptj_smoke]
    single_host: true
    expect: *steady
