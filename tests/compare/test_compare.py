import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel

from d3ds.compare.request import CompareOptions
from d3ds.errors import D3dsError
from tests.support.engines import error_of
from tests.support.pages import assert_fits_phones, readouts
from tests.support.runs import (
    LLAMA,
    cli,
    metrics_of,
    samples_of,
    snapshot,
    summary_of,
    train_on_rank,
    weights_of,
    write_config,
)

POLICIES = "shuffle,balance+d3:estimator=fisher:window=6,shuffle:window=2"
TRAIN = {"steps": 6, "checkpoint_every": 9, "warmup_steps": 2}


def compare_on_rank(config, policies, seeds, longer="0.5"):
    from d3ds.compare.trials import train_all
    from d3ds.train.stopping import StopRequest

    return error_of(
        train_all, CompareOptions(config, (), policies, seeds, None, longer, None), StopRequest()
    )


@pytest.fixture(scope="module")
def compared(ranks, tmp_path_factory):
    """Two seeds are trained first. The command adds the third, through the launcher."""
    config = write_config(tmp_path_factory.mktemp("compare"), train=TRAIN, deepspeed="zero0")
    assert ranks[1].first(compare_on_rank, config, POLICIES, 2) is None
    before = snapshot(config.parent / "run")
    task = f"--task=perplexity={config.parent}/data/*.valid.jsonl"
    shown = cli("compare", config, "--policies", POLICIES, "--seeds", 3, "--longer", 0.5, task)
    after = snapshot(config.parent / "run")
    assert all(after[path] == before[path] for path in before if path.name != "report.html")
    return config, shown, json.loads((config.parent / "run" / "compare.json").read_text())


def test_the_interval_is_that_of_a_paired_test_on_the_runs(compared):
    base, policy, twin = compared[2]["policies"].values()
    losses = [[summary_of(Path(run))["valid_loss"] for run in e["runs"]] for e in (policy, base)]
    assert policy["interval"] == pytest.approx(ttest_rel(*losses).confidence_interval())
    assert len(set(losses[1])) == 3
    assert (twin["interval"], twin["verdict"]["per_token"]) == ([0, 0], "no evidence")
    assert f"{policy['difference']:+.4f}" in compared[1]


def test_scores_are_paired_as_losses_are(compared):
    base, policy, _ = compared[2]["policies"].values()
    values = [np.exp(entry["losses"]) for entry in (policy, base)]
    found = policy["scores"]["perplexity"]["perplexity"]
    assert found["values"] == pytest.approx(values[0], rel=1e-5)
    assert found["interval"] == pytest.approx(ttest_rel(*values).confidence_interval(), abs=1e-3)
    assert "perplexity: perplexity of digits" in compared[1]


def test_the_report_says_what_the_comparison_found(compared, open_page):
    run, (base, policy, _) = compared[0].parent / "run", compared[2]["policies"].values()
    page, (low, high) = open_page(run / "report.html", "comparison"), policy["interval"]
    assert f"(95%: {low:+.4f} to {high:+.4f})" in page.inner_text("#summary")
    assert "shuffle:window=2 shows no evidence of a difference" in page.inner_text("#summary")
    assert page.locator("#differences .seed").count() == 3 * 3
    for against in ("tokens", "seconds"):
        said = "\n".join(readouts(page, f"Training loss against {against}"))
        assert len(set(re.findall(r"^(.+): [\d.]+$", said, re.MULTILINE))) == 4
    assert_fits_phones(page)
    score = base["scores"]["perplexity"]["perplexity"]["mean"]
    assert f"{score:.4g} ±" in page.inner_text("#compared-scores")
    one_run = open_page(Path(cli("report", policy["runs"][0]).strip()))
    assert f"differs by {policy['difference']:+.4f}" in one_run.inner_text("#summary")


def test_entries_share_their_start_and_samples(compared):
    base, policy, _ = ([Path(run) for run in e["runs"]] for e in compared[2]["policies"].values())
    for one, other in zip(base, policy, strict=True):
        assert samples_of(one) != samples_of(other)
        assert sorted(np.ravel(samples_of(one))) == sorted(np.ravel(samples_of(other)))


def test_a_longer_baseline_has_its_own_whole_schedule(compared):
    [longer] = compared[2]["longer"]
    rates = [line["lr"] for line in metrics_of(Path(longer["runs"][0]))]
    assert (longer["share"], len(rates), np.argmax(rates)) == (0.5, 9, 2)
    assert rates[-1] == pytest.approx(0.001)


def tune_on_rank(config):
    from d3ds.compare.trials import train_all
    from d3ds.train.stopping import StopRequest

    train_all(
        CompareOptions(config, (), "shuffle,balance", 2, None, "none", None, True), StopRequest()
    )


def test_the_baselines_rate_is_tuned_first_on_other_seeds(ranks, tmp_path):
    config = write_config(tmp_path, train=TRAIN | {"lr": 0.05}, deepspeed="zero0")
    ranks[1].first(tune_on_rank, config)
    options = ["--policies=shuffle,balance", "--seeds=2", "--longer=none", "--tune-lr", "--ranks=1"]
    shown, run = cli("compare", config, *options), tmp_path / "run"
    found = json.loads((run / "compare.json").read_text())
    tried, best = dict(found["tuning"]["losses"]), found["tuning"]["lr"]
    assert min(tried) < best == min(tried, key=tried.get) < max(tried)
    tuning = sorted(run.glob(f"compare/shuffle-rate-{best:g}-*/seed-*"))
    assert [path.name for path in tuning] == ["seed-1000", "seed-1001"]
    assert tried[best] == pytest.approx(np.mean([summary_of(t)["valid_loss"] for t in tuning]))
    for entry in found["policies"].values():
        assert max(line["lr"] for line in metrics_of(Path(entry["runs"][1]))) == pytest.approx(best)
    assert f"best train.lr is {best:g}" in shown


def diverge_on_rank(config):
    from d3ds.compare.trials import Trials, _train
    from d3ds.train.stopping import StopRequest

    request = CompareOptions(config, (), "shuffle,balance", 2, None, "none", None, True)
    for trial in Trials(request, 1).unfinished():
        _train(trial, StopRequest(), may_diverge=True)
    trials = Trials(request, 1)
    return trials.loss_by_rate, trials.unfinished()[0].config.train.lr


def test_tuning_goes_down_from_a_rate_that_diverges(ranks, tmp_path):
    config = write_config(tmp_path, train=TRAIN | {"lr": 3e12}, deepspeed="zero0")
    assert ranks[1].first(diverge_on_rank, config) == ({3e12: np.inf}, 2e12)


def test_changed_settings_never_reuse_a_result(compared):
    from d3ds.compare.trials import Trials

    def to_train(*overrides):
        return len(
            Trials(
                CompareOptions(compared[0], overrides, POLICIES, 3, 0, "0.5", None), 1
            ).unfinished()
        )

    assert to_train() == to_train("train.log_every=1") == 0
    assert to_train("train.lr=0.02") == to_train("train.eval_samples=2") == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policies", "shuffle"], "two or more"),
        (["--policies", "shuffle,balanse"], "did you mean 'balance'"),
        (["--policies", "shuffle,d3+balance"], "list policies as"),
        (["--policies", "shuffle,d3:windw=3"], "d3:windw=3: schedule.windw: unknown key"),
        (["--policies", "shuffle,d3:adam"], "POLICY:key=value"),
        (["--policies", "shuffle,d3:train.steps=3"], "all entries share train.steps"),
        (["--policies", "shuffle,balance:features=gradients:group_size=3"], "3 does not divide"),
        (["--policies", "shuffle,d3", "--longer", "10%"], "--longer 10%"),
        (["--policies", "shuffle,d3", "--set", "data.valid=[]"], "needs validation data"),
        (
            ["--policies", "shuffle,d3", "--from", "nowhere"],
            "nowhere holds no DeepSpeed checkpoint",
        ),
    ],
)
def test_a_mistake_is_named_before_any_run(tmp_path, arguments, message):
    with pytest.raises(D3dsError, match=message):
        cli("compare", write_config(tmp_path), *arguments)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def source(ranks, tmp_path_factory):
    """A ZeRO-3 run on 2 ranks at a level rate, with checkpoints of steps 2 and 4."""
    level = {"steps": 4, "lr_schedule": "constant", "warmup_steps": 0}
    folder = tmp_path_factory.mktemp("source")
    config = write_config(folder, model=LLAMA, train=level, schedule={"policy": "shuffle"})
    ranks[2].run(train_on_rank, config)
    return config, folder / "run"


def adam_step_of(run):
    [file] = run.glob("checkpoints/step-00000001/zero_pp_rank_0_*optim_states.pt")
    state = torch.load(file, weights_only=False)["optimizer_state_dict"]["optimizer_state_dict"]
    return int(state["state"][0]["step"]), state["param_groups"][0]["weight_decay"]


@pytest.mark.parametrize(
    ("size", "changes", "adam_step"),
    [(1, [], 5), (2, ["deepspeed=zero0"], None), (2, ["model.partitioned=true"], 5)],
    ids=["other ranks", "weights only", "partitioned"],
)
def test_a_run_starts_from_anothers_checkpoint(ranks, source, tmp_path, size, changes, adam_step):
    config, first = source
    before = snapshot(first)
    changes = [*changes, f"model.checkpoint={first}", f"output={tmp_path}", "train.steps=1"]
    log = ranks[size].first(
        train_on_rank, config, *changes, "train.lr=1e-9", "train.weight_decay=0.5"
    )
    assert "finished 1 steps" in log
    for name, weights in weights_of(first).items():
        np.testing.assert_allclose(weights_of(tmp_path)[name], weights, atol=1e-7)
    assert ("starts afresh" in log) if adam_step is None else adam_step_of(tmp_path) == (5, 0.5)
    assert snapshot(first) == before


def test_a_checkpoint_of_another_model_is_refused(source, tmp_path):
    changes = [
        f"model.checkpoint={source[1]}",
        f"output={tmp_path}",
        "model.settings.hidden_size=8",
    ]
    with pytest.raises(D3dsError, match=r"embed_tokens.weight should have the shape \(257, 8\)"):
        cli("check", source[0], *(f"--set={change}" for change in changes))
