"""TensorBoard scalars, written by the supervisor so that they cost the ranks nothing."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from harness.runtime.channel import Message

# Each step up to here, then the mean of every ten, and so on.
_EVERY_STEP_UNTIL = 100


class Scalars:
    def __init__(self, folder: Path) -> None:
        # TensorBoard's own writer would probe for TensorFlow, which takes the TPU.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._window: list[Message] = []
        self._step = self._last_step = self._peak = 0

    def add(self, event: Message) -> None:
        if event["kind"] == "plan":
            self._step, self._last_step = event["done"], event["last"]
        elif event["kind"] == "loss":
            self._step = event["step"]
            self._window.append(event)
            stride = 10 ** (len(str(self._step * 10 // _EVERY_STEP_UNTIL)) - 1)
            if self._step % stride == 0 or self._step == self._last_step:
                self._write_window()
        elif event["kind"] == "metrics" and event.get("group"):
            self._write({f"{event['group']}/{k}": v for k, v in event["values"].items()})
        elif event["kind"] == "counters":
            memory = {k: v for k, v in event["values"].items() if k.startswith("device_")}
            if memory and memory["device_peak_bytes"] > self._peak:
                self._peak = memory["device_peak_bytes"]
                self._write({f"memory/{name}": value for name, value in memory.items()})

    def _write_window(self) -> None:
        window, self._window = self._window, []
        values = {"train/loss": fmean(e["loss"] for e in window), "train/lr": window[-1]["lr"]}
        if timed := [e for e in window if e["seconds"]]:
            seconds = sum(e["seconds"] for e in timed)
            values["speed/step_ms"] = 1000 * seconds / len(timed)
            values["speed/samples_per_s"] = sum(e["samples"] for e in timed) / seconds
        self._write(values)

    def _write(self, values: dict[str, Any]) -> None:
        summary = Summary()
        for tag, value in values.items():
            if isinstance(value, int | float):
                summary.value.add(tag=tag, simple_value=value)
        event = Event(wall_time=time.time(), step=self._step, summary=summary)
        # A full disk is reported by whatever matters more than a curve.
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
