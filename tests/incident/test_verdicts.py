"""Whom `d3ds spikes` blames in someone else's loop. Losses are made up, so the cause is known."""

import json

import numpy as np
import pytest
import torch

import d3ds
from d3ds.report.page import write_report
from tests.support.engines import logged_messages
from tests.support.runs import cli

STEP = 60


def spikes_after(folder, change, batch_size=16, sizes=(2000, 2000), tails=0.0, later=()):
    """`change(losses, ids)` gives the losses of `STEP`. The second source is harder than the first.

    `later` has the rise of all losses, and the gradient norm, for `STEP` and the steps after it.

    Returns the blamed entries, the messages, and the ids of that step.
    """
    generator, network = np.random.default_rng(0), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0)
    sources = {name: range(size) for name, size in zip("ab", sizes, strict=True)}
    keywords = {"batch_size": batch_size, "steps": 90, "policy": "shuffle", "optimizer": optimizer}
    scheduler = d3ds.attach(network, sources, store=folder / "own.zarr", **keywords)
    for _ in scheduler.by_step():
        [part] = scheduler.micro_batches
        losses = 2 + 0.9**scheduler.step + generator.normal(0, 0.1, batch_size)
        losses += 0.5 * (part.ids >= sizes[0]) + 2 * (generator.random(batch_size) < tails)
        if scheduler.step == STEP - 1:
            losses, ids = change(losses, part.ids), part.ids
        rise, norm = dict(enumerate(later, STEP - 1)).get(scheduler.step, (0, 1.0))
        scheduler.record_loss(torch.tensor(losses + rise))
        optimizer.step()
        scheduler.record_step(norm)
    with logged_messages() as messages:
        entries = list(map(json.loads, cli("spikes", folder / "own.zarr").splitlines()))
    return entries, "\n".join(messages), ids.tolist()


@pytest.mark.parametrize("bad", [1, 4, 10])
def test_the_bad_samples_are_blamed_worst_first(tmp_path, bad):
    rise = np.pad([20] + [8] * (bad - 1), (0, 16 - bad))
    entries, said, ids = spikes_after(tmp_path, lambda losses, _: losses + rise)
    assert entries[0]["sample"] == ids[0]
    assert sorted(entry["sample"] for entry in entries) == sorted(ids[:bad])
    for entry in entries:
        source, index = divmod(entry["sample"], 2000)
        assert (entry["step"], entry["source"], entry["index"]) == (STEP, "ab"[source], index)
    assert f"Step {STEP}: the loss rose to" in said
    assert "not the data" not in said


@pytest.mark.parametrize(
    "change",
    [
        lambda losses, _: losses + 2,
        lambda losses, _: losses * 5,
        lambda losses, _: losses + np.linspace(1, 9, len(losses)),
        lambda losses, _: losses * np.nan,
    ],
    ids=["shifted", "scaled", "spread", "broken"],
)
@pytest.mark.parametrize(("batch_size", "tails"), [(16, 0), (256, 0.01)])
def test_a_rise_of_the_whole_batch_is_not_the_data(tmp_path, change, batch_size, tails):
    """Of a large batch, some samples are always odd. They do not account for the rise."""
    entries, said, _ = spikes_after(tmp_path, change, batch_size, (20_000, 20_000), tails)
    assert entries == []
    assert said.startswith(f"1 spike in 90 steps\nStep {STEP}: the loss rose to")
    assert said.endswith("No sample stands out, so the cause is likely not the data.")


def test_the_sample_whose_loss_is_not_a_number_is_blamed(tmp_path):
    entries, _, ids = spikes_after(tmp_path, lambda own, ids: np.where(ids == ids[3], np.nan, own))
    assert [(entry["sample"], entry["loss"]) for entry in entries] == [(ids[3], None)]


def test_a_heading_gives_the_peak_of_each_curve(tmp_path):
    """The gradient norm rises furthest, and not where the loss is highest."""
    said = spikes_after(tmp_path, lambda own, _: own, later=[(0.7, 500), (1, 1), (0.6, 1)])[1]
    peak = d3ds.open_run(tmp_path / "own.zarr").metrics["loss"][STEP]
    assert f": the loss rose to {peak:.4g} at step {STEP + 1} from about 2.2" in said
    assert f", and the gradient norm rose to 500 at step {STEP} from about 1." in said


def test_a_heading_names_a_gradient_norm_that_rose_a_little(tmp_path):
    """One sample is odd, and the others hide it from the step's loss."""
    shift = np.pad([6.0], (0, 15), constant_values=-0.4)
    said = spikes_after(tmp_path, lambda own, _: own + shift, later=[(0, 1.3)])[1]
    assert f"Step {STEP}: the gradient norm rose to 1.3 from about 1. 1 sample" in said


def test_a_clean_loop_has_no_spike(tmp_path):
    assert spikes_after(tmp_path, lambda losses, _: losses)[:2] == ([], "0 spikes in 90 steps")


def test_the_report_on_a_store_marks_the_index(tmp_path, open_page):
    [entry], _, _ = spikes_after(tmp_path, lambda own, ids: own + 20 * (ids == ids[0]))
    page = open_page(write_report(tmp_path / "own.zarr"), "own-loop")
    assert "tokens" not in page.inner_text("#sources")
    page.click("[aria-label='Training loss'] a.spike")
    assert f"Index {entry['index']}, of {entry['source']}." in page.inner_text(f"#spike-{STEP}")
