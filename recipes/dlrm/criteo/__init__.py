"""Criteo click logs: find the files, parse them once into a cache, read rows from the cache.

Importing this package does not import pyarrow, because the preflight uses it and must be quick.
"""

from recipes.dlrm.criteo.cache import ParsedClicks, cache_bytes_needed, cache_root, parse
from recipes.dlrm.criteo.files import find_files, select_files
from recipes.dlrm.criteo.source import ROW

__all__ = [
    "ROW",
    "ParsedClicks",
    "cache_bytes_needed",
    "cache_root",
    "find_files",
    "parse",
    "select_files",
]
