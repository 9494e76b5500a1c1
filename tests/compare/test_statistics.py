import numpy as np
import pytest
from scipy.stats import ttest_1samp

from d3ds.compare.statistics import Curve, interval, seeds_needed, verdict
from d3ds.compare.tuning import next_rate

LENGTHS = np.array([1, 1.1, 1.25])


def noisy(rng, lengths, offsets):
    """A loss that falls by 0.4 for each factor e of tokens; each seed has its own level."""
    return (
        offsets - 0.4 * np.log(lengths)[..., None] + rng.normal(0, 0.004, (*np.shape(lengths), 5))
    )


def test_the_interval_is_students():
    differences = np.array([-0.3, 0.1, -0.2, -0.25])
    assert interval(differences) == pytest.approx(ttest_1samp(differences, 0).confidence_interval())
    assert [verdict(differences + shift) for shift in (-1, 0, 1)] == [
        "helps",
        "no evidence",
        "harms",
    ]


def test_the_interval_of_a_gain_in_tokens_covers_the_truth_19_times_in_20():
    rng, gains, covered = np.random.default_rng(0), [], []
    for _ in range(300):
        offsets = rng.normal(3, 0.1, 5)
        curve = Curve(LENGTHS, noisy(rng, LENGTHS, offsets))
        gain, (low, high) = curve.gain(noisy(rng, np.array(1.15), offsets))
        gains.append(gain)
        covered.append(low <= 0.15 <= high)
    assert np.mean(gains) == pytest.approx(0.15, abs=0.002)
    assert 0.91 < np.mean(covered) < 0.98


def test_no_gain_is_priced_where_longer_runs_do_not_end_lower():
    losses = np.array([[3.0, 3.1], [2.9, 3.0], [2.95, 3.05]])
    assert Curve(LENGTHS, losses).gain(losses[1]) is None
    assert Curve(LENGTHS[:1], losses[:1]).gain(losses[1]) is None


@pytest.mark.parametrize(
    ("worth", "time_ratio", "expected"),
    [
        (1.2, 1.02, "helps"),
        (1.05, 1.2, "harms"),
        (1.1, 1.1, "no evidence"),
        (1.1, 2, "harms"),
        (1.5, 2, "no evidence"),
    ],
)
def test_the_verdict_per_second(worth, time_ratio, expected):
    rng = np.random.default_rng(1)
    curve = Curve(LENGTHS, noisy(rng, LENGTHS, np.arange(5)))
    losses = noisy(rng, np.array(worth), np.arange(5))
    assert curve.verdict_at(losses, np.full(5, time_ratio)) == expected


def test_a_noisy_clock_does_not_make_the_baselines_twin_harmful():
    curve = Curve(LENGTHS, noisy(np.random.default_rng(1), LENGTHS, np.arange(5)))
    assert (
        curve.verdict_at(curve.losses[0], np.array([1.07, 0.9, 1.1, 1.02, 0.97])) == "no evidence"
    )


def test_the_seeds_needed_give_a_verdict_four_times_in_five():
    generator = np.random.default_rng(0)
    pilot = generator.normal(size=5)
    seeds = seeds_needed((pilot - pilot.mean()) / pilot.std(ddof=1) - 0.6)
    verdicts = [verdict(generator.normal(-0.6, 1, seeds)) for _ in range(1000)]
    assert 0.77 < verdicts.count("helps") / 1000 < 0.86
    assert seeds_needed(np.zeros(3)) is None


@pytest.mark.parametrize("best", [1e-4, 9e-4, 1e-3, 0.02])
def test_tuning_ends_at_the_best_rate_of_its_grid(best):
    losses = {}
    while (rate := next_rate(1e-3, losses)) is not None:
        losses[rate] = np.log(rate / best) ** 2 if rate < 3 * best else np.inf
    found = min(losses, key=losses.get)
    assert min(losses) < found < max(losses)
    assert 1 / 1.23 < found / best < 1.23
