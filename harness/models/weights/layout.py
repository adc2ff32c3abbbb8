"""What each family calls the canonical tensors, and whether a checkpoint has them all."""

from collections.abc import Collection
from pathlib import Path

from harness.errors import InputError
from harness.models.architecture import FAMILY_NAMES, Architecture, Family, Shape
from harness.models.weights.files import read_headers
from harness.models.weights.stored import FLOAT_BYTES, StoredTensor
from harness.units import plural

# In the order of NeoX's fused matrix.
PROJECTIONS = ("query", "key", "value")

_GPTJ = {
    "embedding": "transformer.wte.weight",
    "layers": "transformer.h",
    "attention_norm": "ln_1",
    "query": "attn.q_proj",
    "key": "attn.k_proj",
    "value": "attn.v_proj",
    "output": "attn.out_proj",
    "up": "mlp.fc_in",
    "down": "mlp.fc_out",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_NEOX = {
    "embedding": "gpt_neox.embed_in.weight",
    "layers": "gpt_neox.layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **dict.fromkeys(PROJECTIONS, "attention.query_key_value"),
    "output": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "final_norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
}
_WORDS: dict[Family, dict[str, str]] = {
    "gptj": _GPTJ,
    "codegen": _GPTJ | dict.fromkeys(PROJECTIONS, "attn.qkv_proj"),
    "gpt_neox": _NEOX,
}
# Masks and rotary tables, which older releases of transformers saved with the weights.
_BUFFERS = (".attn.bias", ".attention.bias", "masked_bias", "causal_mask", "inv_freq", "_positions")


def stored_name(family: Family, name: str) -> str:
    return ".".join(_WORDS[family].get(word, word) for word in name.split("."))


def module_of(name: str) -> str:
    """Return a tensor's module, such as `query` for `layers.3.query.weight`."""
    return name.split(".")[-2] if "." in name else name


def stored_shape(model: Architecture, name: str, shape: Shape) -> Shape:
    """Checkpoints have matrices as [out, in], no axis for heads, and may fuse the projections."""
    module = module_of(name)
    if module in PROJECTIONS:
        rows = model.width * (1 if model.family == "gptj" else len(PROJECTIONS))
        return (rows, model.width) if name.endswith("weight") else (rows,)
    if module == "output" and name.endswith("weight"):
        return (model.width, model.width)
    return shape if module == "embedding" else shape[::-1]


def match_names(model: Architecture, present: Collection[str], where: object) -> dict[str, str]:
    """Return each canonical tensor's stored name, and refuse too few tensors or too many."""
    names = {name: stored_name(model.family, name) for name in model.shapes()}
    heads = [names["head.weight"], "lm_head.weight"]
    if model.tied_head:
        heads.append(names["embedding"])
    names["head.weight"] = next((head for head in heads if head in present), heads[0])
    described = f"the {FAMILY_NAMES[model.family]} of its config.json"
    if missing := sorted({name for name in names.values() if name not in present}):
        raise InputError(f"{where} lacks {_tensors(missing, f'{described} needs')}.")
    # Serving without them would give other results than the model that was trained.
    unused = set(present) - set(names.values())
    layers = _WORDS[model.family]["layers"]
    if extra := sorted(n for n in unused if n.startswith(layers) and not n.endswith(_BUFFERS)):
        raise InputError(f"{where} has {_tensors(extra, f'{described} does not')}.")
    return names


def locate(folder: Path, model: Architecture) -> dict[str, StoredTensor]:
    """Return where each canonical tensor is, checked for shape, type and the length of its file."""
    headers, shapes = read_headers(folder), model.shapes()
    located = {}
    for name, source in match_names(model, headers, folder).items():
        stored, expected = headers[source], stored_shape(model, name, shapes[name])
        what = f"{source} in {stored.path}"
        if stored.shape != expected:
            raise InputError(
                f"{what} has shape {list(stored.shape)}, and config.json implies {list(expected)}."
            )
        if stored.dtype not in FLOAT_BYTES:
            raise InputError(f"{what} is {stored.dtype}, not a float of 16 bits or more.")
        if stored.offset + stored.span > stored.path.stat().st_size:
            raise InputError(f"{what} ends after the file does: the file is cut short.")
        located[name] = stored
    return located


def _tensors(names: list[str], clause: str) -> str:
    more = " and more" if len(names) > 3 else ""
    return f"{plural(len(names), 'tensor')} that {clause}: {', '.join(names[:3])}{more}"
