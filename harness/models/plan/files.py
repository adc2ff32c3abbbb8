"""Whether a model's files would load, judged from its index and headers."""

from pathlib import Path

from harness.findings import Finding
from harness.models.architecture import Architecture
from harness.models.special_ids import with_special_ids
from harness.models.tokenizer import load_tokenizer
from harness.models.weights.config import ADAPTER_CONFIG, MERGE_ADAPTER
from harness.models.weights.files import ENTRY_FILES, is_index, read_index
from harness.models.weights.layout import locate, match_names
from harness.models.weights.source import Source
from harness.units import format_bytes, plural


def check_files(source: Source, model: Architecture) -> Finding:
    folder = source.folder
    if download := source.to_download():
        entry = next((name for name in ENTRY_FILES if (folder / name).is_file()), "")
        if is_index(entry):
            match_names(model, read_index(folder / entry), source.repository)
        if ADAPTER_CONFIG in download:
            return _unused_adapter(source.repository)
        size = f"{plural(len(download), 'file')}, {format_bytes(sum(download.values()))}"
        return Finding("recipe.files", "ok", f"{size}, will be downloaded")
    return check_folder(folder, model)


def check_folder(folder: Path, model: Architecture) -> Finding:
    """Raises `InputError` if the weights or the tokenizer would not load."""
    files = {stored.path for stored in locate(folder, model).values()}
    tokenizer = load_tokenizer(folder)
    with_special_ids(model, folder, tokenizer)
    if (folder / ADAPTER_CONFIG).exists():
        return _unused_adapter(folder)
    if (ids := tokenizer.get_vocab_size()) > model.vocabulary:
        return Finding(
            "recipe.files",
            "warn",
            f"the tokenizer has {ids:,} ids, and the model only {model.vocabulary:,}",
            "A prompt with one of the others is refused.",
            "Use the tokenizer that the model was trained with",
        )
    size = format_bytes(sum(file.stat().st_size for file in files))
    return Finding(
        "recipe.files", "ok", f"{plural(len(files), 'weight file')}, {size}, in {folder}"
    )


def _unused_adapter(where: object) -> Finding:
    """No failure, because many merged models keep the adapter that they were made with."""
    found = f"{where} also has an adapter, such as LoRA ({ADAPTER_CONFIG})"
    why = "It is not applied: unless it was merged, the replies are those of the base model."
    return Finding("recipe.files", "warn", found, why, MERGE_ADAPTER)
