"""DeepSpeed's monitor settings, with the real TensorBoard and Weights & Biases (offline)."""

import json
import os
import sys
import time
from unittest import mock

import numpy as np
import pytest

import d3ds
from d3ds.errors import D3dsError
from tests.support.engines import Setup, token_dataset, train
from tests.support.runs import cli, metrics_of, train_on_rank, write_config


def with_loggers(folder, *names):
    (folder / "ds.json").write_text(json.dumps({name: {"enabled": True} for name in names}))
    return write_config(folder, deepspeed=str(folder / "ds.json"), train={"log_every": 4})


def train_offline(config):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CONFIG_DIR"], str(config.parent))
    with mock.patch.dict(os.environ, offline | folders):
        return train_on_rank(config)


def test_each_logger_gets_the_schedules_figures_beside_the_loss(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ranks[2].run(train_offline, with_loggers(tmp_path, "csv_monitor", "tensorboard", "wandb"))
    logs, losses = tmp_path / "run" / "logs", [m["loss"] for m in metrics_of(tmp_path / "run")]

    def column(name):
        return np.loadtxt(logs / "csv_monitor" / f"{name}.csv", delimiter=",", skiprows=1, ndmin=2)

    assert column("Train_loss").tolist() == [[4 * n, loss] for n, loss in enumerate(losses, 1)]
    assert len(column("Train_Samples_train_loss")) == 12  # none from a probe
    assert column("Schedule_probe_seconds")[:, 0].tolist() == [0, 12, 24, 32, 36]
    assert (column("Schedule_violation_removed")[:, 1] >= 0).all()
    assert column("Valid_loss_digits")[:, 0].tolist() == [48]

    events = EventAccumulator(str(logs / "tensorboard")).Reload()
    np.testing.assert_allclose([e.value for e in events.Scalars("Train/loss")], losses, rtol=1e-6)
    assert len(events.Scalars("Schedule/seconds")) == 5
    [sent] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(name in sent.read_bytes() for name in (b"Schedule/sort_share", b"Valid/loss"))


def slowly_probed():
    """A probe's pass takes an hour on the clock that the engine reads."""
    engine, now, hours = Setup(2, more={"wall_clock_breakdown": True}).engine(), time.time, [0]

    def add_an_hour(module, inputs, output):
        hours[0] += not module.training

    totals = []
    engine.timers.log = lambda names, **_: totals.extend(
        engine.timers(name).elapsed_total(reset=False) / 1000 for name in names
    )
    with (
        engine.module.register_forward_hook(add_an_hour),
        mock.patch("time.time", lambda: now() + 3600 * hours[0]),
    ):
        train(engine, d3ds.attach(engine, token_dataset(), steps=6, window=3, sketch_dim=50))
    return hours[0], [engine.tput_timer.total_elapsed_time, max(totals)]


def test_no_probe_counts_in_the_engines_throughput_or_timers(ranks):
    hours, seconds = ranks[2].first(slowly_probed)
    assert hours > 10
    assert all(0 < total < 3600 for total in seconds)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_logger_is_named_before_training(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(D3dsError, match=rf"ds.json: {name}.enabled needs .* extra '{name}'"):
        cli("check", with_loggers(tmp_path, name))
