"""Config keys as the command line spells them."""

import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString


def dotted(keys: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        key = f"{prefix}{name}"
        flat |= dotted(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def override(key: str, value: Any) -> str:
    """The argument from which Hydra reads exactly this value."""
    return f"{key}={_spelled(value)}"


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return str(value).lower()
    # Before `${`, OmegaConf reads backslashes as escapes.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return QuotedString(text, Quote.single).with_quotes()
