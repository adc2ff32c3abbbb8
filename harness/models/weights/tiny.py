"""A small GPT-J with seeded random weights, for a smoke test that needs no download."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.models.architecture import Architecture
from harness.models.weights.config import CONFIG, gptj_config
from harness.models.weights.layout import stored_name, stored_shape

# A token for each byte, and the end of text. The odd count exercises the padding of a split.
TINY = Architecture(
    family="gptj",
    layers=2,
    width=64,
    heads=8,
    mlp_width=256,
    vocabulary=257,
    context=128,
    rotary_size=4,
    bos_id=256,
    eos_ids=(256,),
)


def write_tiny(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, shape in TINY.shapes().items():
        # Large enough that the top two logits lie well apart, and depend on the whole prompt.
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        values = generator.normal(mean, 0.2, stored_shape(TINY, name, shape))
        tensors[stored_name("gptj", name)] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(gptj_config(TINY), indent=2))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
