"""Whether a model's files would load, judged from its index and headers."""

from pathlib import Path

from tokenizers import Tokenizer

from harness.errors import InputError
from harness.findings import Finding
from harness.models.architecture import Architecture
from harness.models.weights.files import ENTRY_FILES, is_index, read_index
from harness.models.weights.layout import locate, match_names
from harness.models.weights.source import TOKENIZER, Source
from harness.units import format_bytes, plural


def check_files(source: Source, model: Architecture) -> Finding:
    folder = source.folder
    if download := source.to_download():
        entry = next((name for name in ENTRY_FILES if (folder / name).is_file()), "")
        if is_index(entry):
            match_names(model, read_index(folder / entry), source.repository)
        size = f"{plural(len(download), 'file')}, {format_bytes(sum(download.values()))}"
        return Finding("recipe.files", "ok", f"{size}, will be downloaded")
    return check_folder(folder, model)


def check_folder(folder: Path, model: Architecture) -> Finding:
    """Raises `InputError` if the weights or the tokenizer would not load."""
    files = {stored.path for stored in locate(folder, model).values()}
    try:
        ids = Tokenizer.from_file(str(folder / TOKENIZER)).get_vocab_size()
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{folder / TOKENIZER} cannot be loaded: {error}. transformers writes one with "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        ) from error
    if ids > model.vocabulary:
        return Finding(
            "recipe.files",
            "warn",
            f"{TOKENIZER} has {ids:,} ids, and the model only {model.vocabulary:,}",
            "A prompt with one of the others is refused.",
            "Use the tokenizer that the model was trained with",
        )
    size = format_bytes(sum(file.stat().st_size for file in files))
    return Finding(
        "recipe.files", "ok", f"{plural(len(files), 'weight file')}, {size}, in {folder}"
    )
