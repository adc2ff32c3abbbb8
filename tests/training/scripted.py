"""A recipe whose one weight counts the steps, and whose score at each step is given."""

import os
import signal
from itertools import repeat
from pathlib import Path

from harness.config.job import RecipeSpec


def scripted(*scores, lower=False):
    return [
        "+recipe._target_=tests.training.scripted.ScriptedSpec",
        "+recipe.name=scripted",
        f"+recipe.scores=[{','.join(map(str, scores))}]",
        f"+recipe.lower={lower}",
        f"train.steps={len(scores)}",
        "train.batch_size=4",
    ]


class ScriptedSpec(RecipeSpec):
    scores: list[float]
    lower: bool
    # Sent once, while the fourth step is evaluated.
    signal: str | None = None

    main = "tests.training.scripted:main"


def main(worker):
    import torch

    from harness.training.loop import train
    from harness.training.task import Evaluation, Task

    spec, runtime = worker.config.recipe, worker.runtime
    batch = {"x": torch.zeros(len(runtime.blocks), 1)}

    class Counting(Task):
        steps_per_epoch = 3

        def initial_state(self):
            return {"count": torch.zeros(1)}

        def batches(self, start):
            return repeat(batch)

        def step(self, state, batch, lr):
            return state["count"].add_(1).sum() / runtime.parts

        def evaluation(self):
            return Scripted()

    class Scripted(Evaluation):
        main_score, lower_is_better = "score", spec.lower

        def batches(self):
            yield batch
            sent = Path(worker.config.output, "sent")
            if spec.signal and worker.reporter.step == 4 and not sent.exists():
                sent.touch()
                if spec.signal == "SIGTERM":
                    worker.preempted.set()
                else:
                    os.kill(os.getpid(), signal.Signals[spec.signal])
            yield batch

        def score(self, state, batch):
            return batch["x"] + state["count"]

        def add(self, rows):
            self._step = int(rows[0, 0])

        def metrics(self):
            return {"score": spec.scores[self._step - 1]}

    train(Counting(worker))
