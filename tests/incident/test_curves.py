"""What counts as a spike of a curve, and as a repeat, on made-up numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.incident.spikes import SPIKE, loss_rise, norm_rise
from d3ds.incident.suspects import repeated_tokens
from d3ds.store.losses import SAMPLE, STEP, LossLog


def falling(steps, seed, half_life=10, noise=0.03):
    noises = np.random.default_rng(seed).normal(0, noise, steps)
    return 2 + 9 * 0.5 ** (np.arange(steps) / half_life) + noises


@given(st.integers(1, 400), st.integers(0, 99), st.floats(0.5, 100), st.sampled_from([0, 0.03]))
def test_the_fall_at_the_start_is_no_spike(steps, seed, half_life, noise):
    curve = falling(steps, seed, half_life, noise)
    assert loss_rise(curve).deviations.max() < SPIKE
    assert norm_rise(curve).deviations.max() < SPIKE


@given(st.integers(60, 299), st.integers(1, 12), st.integers(0, 99))
def test_a_jump_is_found_at_its_steps_and_no_others(step, length, seed):
    curve = falling(300, seed)
    curve[step : step + length] += 1.5
    curve[7] = np.nan
    found = np.flatnonzero(loss_rise(curve).deviations >= SPIKE)
    assert found.tolist() == list(range(step, min(step + length, 300)))


def test_a_rise_that_lasts_is_found_where_it_begins():
    curve = falling(300, 0)
    curve[150:] += 3
    found = np.flatnonzero(loss_rise(curve).deviations >= SPIKE)
    assert found[0] == 150
    assert found[-1] < 170


def test_an_infinite_loss_is_a_spike_and_an_overflowed_norm_is_not():
    curve = falling(100, 0)
    curve[70] = np.inf
    assert np.flatnonzero(loss_rise(curve).deviations >= SPIKE).tolist() == [70]
    assert norm_rise(curve).deviations.max() < SPIKE


@given(st.integers(1, 40), st.integers(0, 99))
def test_a_phrase_repeats_and_chance_does_not(period, seed):
    generator = np.random.default_rng(seed)
    tokens = np.resize(generator.integers(50, size=period), 128)
    assert repeated_tokens(tokens).all()
    tokens[:12] = 50 + np.arange(12)
    assert not repeated_tokens(tokens)[:12].any()
    assert repeated_tokens(generator.integers(3, size=128)) is None


@pytest.mark.parametrize("damaged", ["steps.bin", "samples.bin"])
def test_damage_to_the_records_costs_one_step(tmp_path, damaged):
    (tmp_path / "log").mkdir()
    log, written = LossLog(tmp_path), {}
    for step in [0, 1, 2, 3, 2, 3, 5]:  # a resume trains two again, and one is not recorded
        written[step] = np.zeros(3, SAMPLE)
        written[step]["loss"] = np.random.default_rng(len(written) + step).random(3)
        log.write(step, 1.0, 2.0, written[step])
    content = bytearray((tmp_path / "log" / damaged).read_bytes())
    assert len(content) == {"steps.bin": 6 * STEP.itemsize, "samples.bin": 15 * 24}[damaged]
    content[8] ^= 1
    (tmp_path / "log" / damaged).write_bytes(content)
    wanted = [None, *(written.get(step) for step in range(1, 7))]
    for found in (log.span(0, 7), map(log.samples, range(7))):
        assert list(map(repr, found)) == list(map(repr, wanted))
