"""Tries the examined environment's own torch and torch_xla, and reports each stage as it ends.

usage: probe.py STAGE...
"""

import faulthandler
import json
import sys
from importlib import import_module
from pathlib import Path

MARK = "harness-probe:"


def import_torch() -> object:
    return "torch " + import_module("torch").__version__


def import_xla() -> object:
    return "{} and torch_xla {}".format(import_torch(), import_module("torch_xla").__version__)


def numpy_round_trip() -> object:
    values = import_module("numpy").arange(4, dtype="float32")
    return (import_module("torch").from_numpy(values) * 2).numpy().tolist()


def use_devices() -> object:
    # Both of its functions are in every release from 1.13 on.
    model = import_module("torch_xla.core.xla_model")
    devices = model.get_xla_supported_devices()
    values = import_module("torch").arange(4.0).to(devices[0])
    kind = model.xla_device_hw(values.device)
    return {"kind": kind, "count": len(devices), "doubled": (values + values).cpu().tolist()}


STAGES = {
    "torch": import_torch,
    "xla": import_xla,
    "numpy": numpy_round_trip,
    "devices": use_devices,
}

if __name__ == "__main__":
    faulthandler.enable()
    # This folder must not hide a module of the environment.
    sys.path[:] = [
        entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent
    ]
    for name in sys.argv[1:]:
        print("\n" + MARK + json.dumps(STAGES[name]()), flush=True)
