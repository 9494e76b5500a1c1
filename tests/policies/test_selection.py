import numpy as np
import pytest

from d3ds.config.train import TrainConfig
from d3ds.experimental.dynamic_loss import dynamic_weights
from d3ds.policies.registry import policy_class
from d3ds.window import Window

LOSSES = [3.0, 6, 1, 5, 2, 4]


def kept(policy, measured, progress=0.0, **settings):
    window = Window(
        np.zeros((1, 6)), measured, {}, 0.5, progress=np.array([progress]), oversample=2
    )
    return policy_class(policy)(**settings).plan(window).selection[0, :3].tolist()


@pytest.mark.parametrize(
    ("policy", "settings", "losses"),
    [
        ("high_loss", {}, {4, 5, 6}),
        ("moderate_loss", {}, {3, 4, 5}),
        ("self_paced", {"progress": 0}, {1, 2, 3}),
        ("self_paced", {"progress": 1}, {3, 6, 1}),  # as drawn
        ("self_paced", {"progress": 0.5, "threshold": (1, 9)}, {3, 1, 5}),
        ("self_paced", {"progress": 0, "threshold": (1, 9)}, {1, 2, 3}),
    ],
)
def test_selection_by_loss(policy, settings, losses):
    assert {
        LOSSES[n] for n in kept(policy, {"sample_loss": np.array([LOSSES])}, **settings)
    } == losses


def test_greats_passes_over_a_copy_of_what_it_has_taken():
    gradients = np.array([[[-1, 0], [2, 0], [1.9, 0], [0, 1.5], [0, -1], [0.5, 0.5]]])
    measured = {"candidate_gradient": gradients, "target_gradient": np.array([1.0, 1])}
    # Gains: -.5, 1, .95, .75, -.5, .5. Taking the second leaves its copy with 0.
    assert kept("greats", measured) == [1, 3, 5]


@pytest.mark.parametrize(
    ("strategy", "scores"),
    [("linupper", [0, 0.5, 1, 1]), ("quadratic", [0, 0.75, 1, 0]), ("extremes", [1, 0.5, 0, 1])],
)
def test_dynamic_loss_weights(strategy, scores):
    found = dynamic_weights(np.array([2.0, 3, 4, 6]), TrainConfig(steps=1, reweight=strategy))
    assert found == pytest.approx(
        np.exp(np.divide(scores, 0.4)) / np.exp(np.divide(scores, 0.4)).sum()
    )
