"""A policy of your own. In a config: `schedule: {policy: "examples/own_policy.py:Calm"}`."""

import numpy as np

import d3ds


class Calm(d3ds.Policy):
    """Train first on the batches with the smallest gradients."""

    needs = ("gradient",)
    reverse: bool = False  # a setting: `schedule.reverse: true`, or `Calm(reverse=True)`

    def plan(self, window):
        norms = np.linalg.norm(window["gradient"], axis=1)
        order = np.argsort(-norms if self.reverse else norms)
        return d3ds.Plan(order=order, findings={"gradient_norm": norms})
