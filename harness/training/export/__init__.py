"""A checkpoint as ONNX: `source` finds it, a recipe builds an `Exportable`, `onnx_file` writes."""
