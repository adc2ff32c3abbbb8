"""The keys and needs of the language model server."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from harness.config.job import JobConfig, RecipeSpec
from harness.config.schema import Count, Text
from recipes.gptj.weights.config import read_architecture

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# By torch's names, which the short ones become.
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"],
    BeforeValidator(lambda name: _SHORT_DTYPES.get(str(name), name)),
]


class GptjSpec(RecipeSpec):
    """Ranks and the server take the keys that may be null from `prepare`, which resolves them."""

    # None is the tiny seeded model.
    model: Text | None
    revision: Text | None
    dtype: Dtype | None
    tensor_parallel: Count | None
    offload: Literal["cpu", "disk"] | None
    offload_folder: Text | None
    quantize: Literal["int8"] | None
    slots: Count
    context: Count | None
    prefill_chunk: Count

    main = "recipes.gptj.recipe:main"
    supervise = "harness.serving.service:serve"
    trains = False

    def prepare(self, config: JobConfig, say: Callable[[str], None]) -> dict[str, Any]:
        """Fetch the model, and resolve every default.

        folder           has config.json, the weights and tokenizer.json
        name             of the model, for clients
        vocabulary       rows of the embedding, before any padding; the tokenizer may have fewer
        eos_ids, bos_id  a list that may be empty; an id or None
        dtype            torch's name: float32, bfloat16 or float16
        tensor_parallel, copies   their product is the number of devices
        slots            sequences at once over all copies: a multiple of `copies`
        context, prefill_chunk    in tokens; the chunk is at most the context
        offload_folder   where `offload=disk` may write; it need not exist yet
        """
        from harness.paths import cache_folder
        from recipes.gptj.weights.tiny import write_tiny

        folder = Path(self.model or Path(config.output, "model"))
        if self.model is None:
            write_tiny(folder, config.seed)
        model, devices = read_architecture(folder), config.runtime.devices or 1
        split = self.tensor_parallel or model.splits(devices)[-1]
        copies, context = devices // split, self.context or model.context
        return {
            "folder": str(folder.absolute()),
            "name": self.model or "tiny-gptj",
            "context": context,
            "vocabulary": model.vocabulary,
            "eos_ids": list(model.eos_ids),
            "bos_id": model.bos_id,
            "dtype": self.dtype or ("bfloat16" if config.runtime.device == "tpu" else "float32"),
            "tensor_parallel": split,
            "copies": copies,
            "slots": -(-self.slots // copies) * copies,
            "prefill_chunk": min(self.prefill_chunk, context),
            "offload_folder": self.offload_folder or str(cache_folder() / "offload"),
        }
