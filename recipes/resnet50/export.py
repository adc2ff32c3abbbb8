"""ResNet50 for `export`: torchvision's own module, with the trained weights."""

import json

import numpy as np
import torch

from harness.errors import InputError
from harness.training.export.exportable import Arrays, Exportable, require_tensors
from harness.training.restore import Checkpoint
from recipes.resnet50.model import DEVIATION, MEAN, Network, skeleton
from recipes.resnet50.spec import ResNetSpec


def build(spec: ResNetSpec, checkpoint: Checkpoint) -> Exportable:
    # The classes come from the checkpoint, since the image folder may be on another machine.
    weights, blocks, size = checkpoint.whole(), spec.model.blocks, spec.data.size
    if "fc.bias" not in weights:
        raise InputError(f"{checkpoint.folder} holds no ResNet: fc.bias is absent.")
    classes = len(weights["fc.bias"])
    module, network = skeleton(blocks, classes), Network(blocks, classes)
    blanks = module.state_dict()
    trained = {name: blanks[name] for name in (*network.parameters, *network.statistics)}
    require_tensors(checkpoint, trained)
    # Batch norm's count of batches is not saved, and nothing reads it.
    filled = {name: weights[name] if name in trained else torch.tensor(0) for name in blanks}
    module.load_state_dict(filled, assign=True)

    def sample(batch: int, random: np.random.Generator) -> Arrays:
        return {"images": random.standard_normal((batch, 3, size, size), np.float32)}

    def reference(inputs: Arrays) -> Arrays:
        return {"logits": network.logits(weights, torch.from_numpy(inputs["images"])).numpy()}

    resized = (
        f"the short side resized to {size * 256 // 224} and the centre cropped"
        if spec.data.augment
        else "resized to the square"
    )
    names = checkpoint.manifest.identity.get("recipe", {}).get("class_names")
    return Exportable(
        module=module,
        inputs={"images": f"RGB, {resized}, as (pixel / 255 - {MEAN}) / {DEVIATION}"},
        outputs={"logits": "a score for each class, before the softmax"},
        sample=sample,
        reference=reference,
        metadata={"class_names": json.dumps(names)} if names else {},
    )
