name: checked
cases:
  dlrm:
    args: [recipe=dlrm, recipe.model.rows=50, recipe.data.rows=500, train.optimizer=sgd]
    steps: 6
    batch_per_device: 8
    checks: [eager, resume, onnx]
