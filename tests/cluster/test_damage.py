"""Starting from a checkpoint, or scoring one: damage is refused before any pickle is opened."""

import json
import shutil
from unittest import mock

import pytest
import torch

from d3ds.errors import D3dsError
from tests.support.runs import GPT2, cli, metrics_of, train_on_rank, write_config

SECTIONS = {"train": {"steps": 4, "eval_every": 2}, "schedule": {"policy": "shuffle"}}
WIDER = GPT2 | {"settings": GPT2["settings"] | {"n_embd": 32}}


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """Stopped and resumed on ZeRO-3, in a path that is full of glob characters."""
    folder = tmp_path_factory.mktemp("damage")
    run = folder / "a*?" / "b[1]"
    config = write_config(folder, output=str(run), **SECTIONS)
    assert "stopped after step 1" in ranks[2].first(train_on_rank, config, stop_at=1)
    log = ranks[2].first(train_on_rank, config)
    assert "resuming" in log
    assert "finished 4 steps" in log
    return run


@pytest.fixture
def no_pickles():
    with mock.patch.object(torch, "load", side_effect=AssertionError("a pickle was opened")):
        yield


def loss_of(model, run, *options):
    task = f"perplexity={run.parents[1]}/data/*.valid.jsonl"
    return json.loads(cli("eval", model, "--task", task, *options))["perplexity"]["loss"]


def starting_from(checkpoint, folder, model=GPT2, **sections):
    return write_config(
        folder, model=model | {"checkpoint": str(checkpoint)}, **SECTIONS, **sections
    )


def test_a_path_with_glob_characters_is_scored_and_started_from(ranks, run, tmp_path):
    for model, step in [(run, 4), (run / "checkpoints" / "step-00000002", 2)]:
        assert loss_of(model, run) == pytest.approx(
            metrics_of(run)[step - 1]["valid_loss"], rel=1e-6
        )
    first_losses = []
    for stage in ("zero3", "zero1"):  # with the optimizer's state, and through zero_to_fp32
        ranks[2].run(train_on_rank, starting_from(run, tmp_path / stage, deepspeed=stage))
        first_losses.append(metrics_of(tmp_path / stage / "run")[0]["loss"])
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-6)
    assert first_losses[0] < metrics_of(run)[0]["loss"] - 0.1


def zero_8_kb(path):
    content = path.read_bytes()
    at = len(content) * 5 // 6  # among the master weights
    assert any(content[at : at + 8192])
    path.write_bytes(content[:at] + bytes(8192) + content[at + 8192 :])


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def add_a_rank(path):
    shutil.copy(path, path.with_name(path.name.replace("rank_1", "rank_2")))


@pytest.mark.parametrize(
    ("file", "damage", "is_foreign"),
    [
        ("*rank_1*optim*", zero_8_kb, False),
        ("*rank_0*model*", truncate, False),
        ("*rank_1*optim*", add_a_rank, False),
        ("*rank_1*model*", lambda path: path.unlink(), False),
        ("manifest.json", lambda path: path.unlink(), False),
        ("*rank_1*optim*", zero_8_kb, True),
        ("*rank_0*model*", truncate, True),
    ],
)
def test_damage_is_refused(run, tmp_path, no_pickles, file, damage, is_foreign):
    checkpoint = shutil.copytree(run, tmp_path / "copy") / "checkpoints" / "step-00000002"
    if is_foreign:
        checkpoint = checkpoint.rename(tmp_path / "global_step2")
        (checkpoint / "manifest.json").unlink()
    damage(next(checkpoint.glob(file)))
    with pytest.raises(D3dsError, match=r"MODEL: .* is damaged"):
        loss_of(checkpoint, run, "--base", run / "model", "--seq-len", 16)
    with pytest.raises(D3dsError, match=r"model.checkpoint: .* is damaged"):
        cli("check", starting_from(checkpoint, tmp_path))


def test_check_knows_another_model_without_opening_a_pickle(run, tmp_path, no_pickles):
    cli("check", starting_from(run, tmp_path))
    with pytest.raises(D3dsError, match=r"another model: transformer.wte.weight should have"):
        cli("check", starting_from(run, tmp_path, WIDER))


def test_without_a_manifest_another_model_is_refused_at_the_start(ranks, run, tmp_path):
    foreign = shutil.copytree(run / "checkpoints" / "step-00000002", tmp_path / "global_step2")
    (foreign / "manifest.json").unlink()
    for log in ranks[2].run(train_on_rank, starting_from(foreign, tmp_path, WIDER)):
        assert "another model: transformer.wte.weight should have" in log
