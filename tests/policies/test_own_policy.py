"""A researcher's policy, in their own file, through everything that the built-ins have."""

import dataclasses
import json
import warnings
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import d3ds
from d3ds.compare.request import CompareOptions
from d3ds.compare.trials import Trials
from d3ds.config.policies import SETTINGS, default_window, schema_of
from d3ds.order.shuffle import shuffled_batches
from d3ds.policies.base import settings_of
from d3ds.policies.registry import BUILT_IN, policy_class
from tests.support.loops import Loop, mean_loss, numbered, sample_losses
from tests.support.runs import assert_identical, cli, samples_of, train_on_rank, write_config

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_policy.py"
DRAWN = shuffled_batches(40, 4, 10, seed=0)


def batch_of(ids):
    return torch.utils.data.default_collate([numbered(40)[index] for index in ids])


def run(**keywords):
    return Loop(numbered(40), **{"steps": 10, "window": 5} | keywords).train()


def test_the_example_orders_by_the_true_gradient_norm(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 20
    model, norms = Loop(numbered(40), policy="shuffle").model, []
    for ids in DRAWN[:5]:
        [gradient] = torch.autograd.grad(mean_loss(model, batch_of(ids)), model.weight)
        norms.append(float(gradient.norm()))
    settings = {"policy": f"{EXAMPLE}:Calm", "sketch_dim": 100_000}
    assert run(store=tmp_path, **settings)[:5] == DRAWN[np.argsort(norms)].tolist()
    assert run(reverse=True, **settings)[:5] == DRAWN[np.argsort(norms)[::-1]].tolist()
    np.testing.assert_allclose(d3ds.open_run(tmp_path).array("gradient_norm", 0), norms, rtol=1e-4)
    assert run(shadow=True, **settings) == DRAWN.tolist()


class Drop(d3ds.Measurement):
    """How far each batch's loss falls after a step on it."""

    arrays: ClassVar = {"drop": d3ds.ArraySpec(("steps",), prunable=True)}

    def passes(self, shape):
        return 5 / 3

    def run(self, prober, window):
        drops = []
        for batch in prober.load(window.samples):
            before, gradient = prober.loss(batch), prober.gradient(batch)
            prober.move(gradient, [-window.step_size] * len(gradient))
            drops.append(before - prober.loss(batch))
            prober.restore_weights()
        return {"drop": torch.stack(drops)}


class Greedy(d3ds.Policy):
    needs = (Drop(), "sample_loss", "gradient", "loss")

    def plan(self, window):
        assert window["gradient"].shape == (len(window), 3500)
        np.testing.assert_allclose(window["loss"], window["sample_loss"].mean(axis=1), rtol=1e-5)
        return d3ds.Plan(order=np.argsort(-window["drop"]))


def test_its_own_measurement_comes_with_losses_and_gradients(tmp_path):
    trained, opened = run(policy=Greedy(), store=tmp_path, steps=5), d3ds.open_run(tmp_path)
    for row, ids in enumerate(DRAWN[:5]):
        model, batch = Loop(numbered(40), policy="shuffle").model, batch_of(ids)
        before = sample_losses(model, batch)
        np.testing.assert_allclose(opened.array("sample_loss", 0)[row], before.detach(), rtol=1e-5)
        before.mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        drop = (before.mean() - mean_loss(model, batch)).item()
        assert opened.array("drop", 0)[row] == pytest.approx(drop, rel=1e-3)
    assert trained == DRAWN[np.argsort(-opened.array("drop", 0))].tolist()


def test_a_budget_and_retention_cover_its_measurement(tmp_path):
    """Its passes add up to 3 1/3, so this budget pays for every second window."""
    run(policy=Greedy(), store=tmp_path, window=2, max_overhead=1.7, keep_sketches=2)
    assert [path.name for path in tmp_path.glob("drop/c.*")] == ["c.3.0"]
    assert sorted(path.name for path in tmp_path.glob("loss/c.*")) == ["c.1.0", "c.3.0"]
    assert cli("store", "verify", tmp_path) == "5 windows verified\n"


class Annotated(d3ds.Policy):
    shift: int = 1

    def plan(self, window):
        return d3ds.Plan(np.roll(np.arange(len(window)), self.shift))


@dataclasses.dataclass(frozen=True)
class Frozen(d3ds.Policy):
    shift: int = 1
    plan = Annotated.plan


class WithInit(d3ds.Policy):
    plan = Annotated.plan

    def __init__(self, shift: int = 1):
        self.shift = shift


@pytest.mark.parametrize("kind", [Annotated, Frozen, WithInit])
def test_settings_come_from_the_object_or_the_schedule(tmp_path, kind):
    expected = np.roll(DRAWN[:5], 2, axis=0).tolist()
    assert run(policy=kind(), store=tmp_path)[:5] != expected
    assert run(policy=kind(shift=2), store=tmp_path)[:5] == expected  # not the stored plan
    assert run(policy=f"{__file__}:{kind.__name__}", shift=2)[:5] == expected
    with pytest.raises(d3ds.D3dsError, match="shift: should be a valid integer"):
        run(policy=kind, shift="far")
    with pytest.raises(d3ds.D3dsError, match="shfit: unknown key; did you mean 'shift'"):
        run(policy=kind, shfit=2)


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (None, "Calm", "cannot load .*mine.py: No such file"),
        ("import d3ds\nclass Calm(d3ds.Policy", "Calm", "SyntaxError.*line 2"),
        ("\n\nimport absent", "Calm", "line 3: ModuleNotFoundError"),
        (EXAMPLE.read_text(), "Clam", "named 'Clam'; did you mean 'Calm'"),
        ("class Calm: pass", "Calm", "no subclass of d3ds.Policy named 'Calm'"),
        ("import d3ds\nclass Calm(d3ds.Policy): pass", "Calm", "has no method plan"),
        (EXAMPLE.read_text().replace('("gradient",', '("gradeint",'), "Calm", "mean 'gradient'"),
        (EXAMPLE.read_text().replace('("gradient",)', "()"), "Calm", "Add to its needs"),
        (EXAMPLE.read_text().replace("reverse:", "window:"), "Calm", "the planner's key"),
    ],
    ids=range(9),
)
def test_mistakes_in_the_file_are_named(tmp_path, source, name, words):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(d3ds.D3dsError, match=words):
        run(policy=f"{tmp_path}/mine.py:{name}")


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, []),
        ({"policy": "d3", "probes": 2, "sketch_dim": 9}, []),
        ({"policy": "d3", "estimator": "adam", "probes": 2, "decay": 0.5}, ["probes", "decay"]),
        ({"policy": "balance", "solver": "search", "group_size": 2}, ["solver", "group_size"]),
        ({"policy": "shuffle", "oversample": 3, "max_overhead": 1}, ["oversample", "max_overhead"]),
        ({"policy": ["high_loss", "balance"], "oversample": 3, "decay": 0.5}, []),
        ({"policy": Annotated(), "estimator": "adam"}, ["estimator"]),
        ({"policy": "shuffle", "order": {"score": "length"}}, ["order.score"]),
    ],
)
def test_a_setting_without_effect_draws_a_warning(settings, keys):
    with warnings.catch_warnings(record=True, action="always") as caught:
        Loop(numbered(40), **settings)
    said = [str(each.message) for each in caught if each.category is d3ds.ScheduleWarning]
    assert sorted(text.split()[1] for text in said) == sorted(keys)


@pytest.mark.parametrize("name", sorted({*BUILT_IN, *SETTINGS}))
def test_the_config_knows_each_built_in_policys_settings(name):
    kind, schema = policy_class(name), schema_of(name)
    assert repr(settings_of(kind).model_fields) == repr(schema.model_fields)
    assert kind().default_window == default_window(name, schema())


class Backwards(d3ds.Policy):
    kind, needs = "group", ("tokens",)
    lane_tokens: int = 2

    def plan(self, window):
        return d3ds.Plan(grouping=np.arange(window.samples.size)[::-1].reshape(len(window), -1))


@pytest.mark.parametrize("width", [1, 2, 4])
def test_with_lane_tokens_it_plans_each_lane_by_itself(width):
    keywords = {"tokens_fn": lambda sample: [1, 2], "lane_tokens": 2 * width}
    lanes = DRAWN[:5].reshape(5, -1, width)
    assert run(policy=Backwards, **keywords)[:5] == lanes[::-1, :, ::-1].reshape(5, 4).tolist()


PICKY = """
import pathlib, numpy as np, d3ds
from picky_helper import SIGN
pathlib.Path(__file__).with_name("imported").touch()

class Picky(d3ds.Policy):
    kind, needs = "select", ["sample_loss"]
    sign: int = SIGN

    def plan(self, window):
        return d3ds.Plan(selection=np.argsort(self.sign * window["sample_loss"], kind="stable"))
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "mine.py").write_text(PICKY)
    (tmp_path / "picky_helper.py").write_text("SIGN = 1\n")
    schedule = {"policy": [f"{tmp_path}/mine.py:Picky", "balance"], "sign": -1, "window": 2}
    return write_config(tmp_path, schedule=schedule, train={"steps": 6})


def test_the_trainer_resumes_it_and_reading_the_run_never_imports_it(ranks, config, tmp_path):
    whole, folder = tmp_path / "whole", tmp_path / "run"
    ranks[2].run(train_on_rank, config, f"output={whole}")
    assert "Stopped" in ranks[2].first(train_on_rank, config, stop_at=11)
    ranks[2].run(train_on_rank, folder / "config.yaml")
    assert_identical(folder, whole)
    losses, kept = (d3ds.open_run(folder).array(name, 0) for name in ("sample_loss", "selection"))
    assert (np.diff(np.take_along_axis(losses, kept, 1)) <= 0).all()
    (tmp_path / "imported").unlink()
    (tmp_path / "mine.py").write_text(PICKY + "# edited, so that it would be run again\n")
    assert d3ds.open_run(folder).ledger.tolist() == samples_of(whole)
    cli("report", folder)
    assert json.loads(cli("export", folder, "--tokens", tmp_path / "out"))["steps"] == 6
    assert "mine.py:Picky then balance" in (folder / "report.html").read_text()
    assert not (tmp_path / "imported").exists()


def test_compare_trains_again_when_its_code_has_changed(config, tmp_path):
    def folders():
        entries = f"shuffle,{tmp_path}/mine.py:Picky+d3:sign=1"
        trials = Trials(CompareOptions(config, (), entries, 2, None, "none", None), ranks=1)
        return [own[0].config.output for own in trials.entries.values()]

    found = [folders(), folders()]
    for name in ("mine.py", "picky_helper.py"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "CHANGED = True\n")
        found.append(folders())
    baselines, own = zip(*found, strict=True)
    assert (len(set(baselines)), own[0] == own[1], len(set(own))) == (1, True, 3)


def test_a_stage_with_another_policy_does_not_inherit_its_settings(config):
    stages = "stages=[{name: a}, {name: b, schedule: {policy: shuffle}}]"
    assert "schedule: shuffle;" in cli("check", config, "--set", stages)
