"""The learning rate of a step."""

from harness.config.schema import TrainConfig

_FLOOR = 1e-7


def warmup_and_decay(train: TrainConfig, step: int) -> float:
    """DLRM's: a linear rise, a hold, then a quadratic fall whose last value stays."""
    if step < train.warmup_steps:
        return train.lr * step / train.warmup_steps
    start = max(train.decay_start, train.warmup_steps)
    if not train.decay_steps or step < start:
        return train.lr
    left = max(start + train.decay_steps - step, 1)
    return max(train.lr * (left / train.decay_steps) ** 2, min(_FLOOR, train.lr))
