"""The learning rate as a function of the step, so that a checkpoint holds no schedule."""

import math

from d3ds.config.train import TrainConfig


def warmup_steps(train: TrainConfig, steps: int) -> int:
    return min(steps // 20, 2000) if train.warmup_steps is None else train.warmup_steps


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """Return the rate of step 1, 2, ... of `steps`."""
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return train.lr * step / warmup
    if train.lr_schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - 1 - warmup) / max(steps - warmup - 1, 1))) / 2
    elif train.lr_schedule == "wsd":
        height = min((steps - step) / (train.decay_steps or max(steps // 5, 1)), 1)
    else:
        height = 1
    return train.lr if height == 1 else train.lr * (train.min_lr_ratio * (1 - height) + height)
