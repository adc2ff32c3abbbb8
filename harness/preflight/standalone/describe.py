"""Prints what only an interpreter itself can tell, as one line of JSON. Standard library only."""

import json
import os
import platform
import re
import sys
from pathlib import Path

# Start-up files of the examined environment may print, too.
MARK = "harness-describe:"


def markers() -> "dict[str, str]":
    """The variables of PEP 508 that differ between interpreters on one host."""
    return {
        "python_version": ".".join(platform.python_version().split(".")[:2]),
        "python_full_version": platform.python_version().rstrip("+"),
        "implementation_name": sys.implementation.name,
        "implementation_version": ".".join(map(str, sys.implementation.version[:3])),
        "platform_python_implementation": platform.python_implementation(),
    }


def glibc() -> "str | None":
    try:
        number = re.search(r"\d+\.\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return None
    return number.group() if number else None


def mapped(prefix: str) -> "str | None":
    """The file of a library that this process has loaded."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return None
    paths = (line.split(None, 5)[-1] for line in lines)
    return next((path for path in paths if Path(path).name.startswith(prefix)), None)


def load_libstdcxx() -> "str | None":
    """Have the loader itself choose the copy. Returns its complaint, if it has one."""
    try:
        import ctypes

        ctypes.CDLL("libstdc++.so.6")
    except ImportError:
        return None
    except OSError as error:
        return str(error)
    return None


def describe() -> "dict[str, object]":
    here = Path(__file__).resolve().parent
    return {
        "executable": sys.executable,
        "base_prefix": sys.base_prefix,
        "path": [entry for entry in sys.path if Path(entry).resolve() != here],
        "markers": markers(),
        "glibc": glibc(),
        "libpython": mapped("libpython"),
        "libstdcxx_error": load_libstdcxx(),
        "libstdcxx": mapped("libstdc++.so"),
    }


if __name__ == "__main__":
    print("\n" + MARK + json.dumps(describe()))
