"""The benchmarks' figures are right. Where they are times, a clock that counts work stands in."""

import contextlib
import json
import statistics
from unittest import mock

import numpy as np
import pytest
import torch

from d3ds.bench import estimators
from d3ds.bench.figures import Options
from d3ds.bench.spikes import write_spiky_run
from d3ds.bench.suite import run_here
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.loading.layout import Layout
from tests.support.neighbours import isolated
from tests.support.runs import cli, write_config

QUICK = Options(quick=True)


def by_name(figures):
    return {figure["name"]: figure["samples"] for figure in figures}


def in_tokens(name, options):
    """Run a benchmark on a clock that ticks once for each token that this rank's model is given."""
    tokens = [0]

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            tokens[0] += inputs[0].numel()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(count)
    with hook, mock.patch("time.perf_counter", lambda: float(tokens[0])):
        return by_name(run_here(name, options))


@pytest.mark.slow
def test_the_command_prints_the_figures_that_it_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = cli("bench", "solvers", "balance", "store", "report", "--quick", "--json", "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["hardware"]["processor"] in shown
    assert list(report["benchmarks"]) == ["solvers", "balance", "store", "report"]
    figures = [figure for figures in report["benchmarks"].values() for figure in figures]
    for figure in figures:
        samples = figure["samples"]
        deciles = samples * 9
        if len(samples) > 1:
            deciles = statistics.quantiles(samples, n=10, method="inclusive")
        wanted = [deciles[4], statistics.fmean(samples), deciles[0], deciles[8]]
        found = [figure[key] for key in ("median", "mean", "p10", "p90")]
        assert found == pytest.approx(wanted)
        [row] = (line for line in shown.splitlines() if line.startswith(figure["name"] + "  "))
        assert row.split()[-5:] == [*(f"{value:.3g}" for value in found), str(len(samples))]
    found = by_name(figures)
    rsr, search = (found[f"{name} at L = 20: cost over row_sum's"] for name in ("rsr", "search"))
    assert 0 < search[0] <= rsr[0] < 1
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_the_cpus_kernel_is_checked_and_measured_in_each_alignment():
    found = by_name(run_here("sketch", QUICK))
    assert found["largest error against the reference"][0] < 1e-4
    bandwidth = found["memory bandwidth, measured by sum(): GB per second"]
    for case in ("aligned", "one unaligned shard", "all shards unaligned"):
        where = f"1,100,000 elements in bf16, {case}"
        shares = np.divide(found[f"{where}: GB read per second"], bandwidth)
        assert found[f"{where}: share of memory bandwidth"] == pytest.approx(shares)


def test_a_probe_for_adam_doubles_the_passes_of_a_step(ranks):
    found = ranks[2].first(in_tokens, "step", Options(quick=True, estimators=("adam", "balance")))
    assert next(iter(found.values())) == [2 * 64]  # a rank's half of 4 samples
    assert found["adam: step time over plain"] == [2]
    assert found["balance: step time over plain"] == [1]
    assert found["adam: share of sketch, all-reduce, solve and store"] == [0]


def test_recording_is_timed_apart_from_training(ranks):
    assert list(ranks[2].first(in_tokens, "record", QUICK).values()) == [[128] * 2, [0, 0], [0, 0]]


def test_selection_pays_for_twice_the_batch_and_less_when_batched(ranks):
    [plain], [single], [batched], [top_k] = ranks[2].first(in_tokens, "select", QUICK).values()
    assert plain == 2 * 64
    assert single > batched == top_k >= 1 + 2


def test_watching_adds_no_pass_and_ranks_samples_as_their_gradients_do(ranks):
    found = ranks[2].first(in_tokens, "watch", QUICK)
    assert found["watch, 1,024 numbers: step time over plain"] == [1]
    assert found["the same, with exact scores over the watched layers only"][0] > 0.9


def test_steering_adds_less_than_a_step_for_each_window_of_four(ranks):
    [ratio] = ranks[2].first(in_tokens, "steer", QUICK)["steer: step time over plain"]
    assert 1 < ratio < 1.25


def test_the_layout_trains_as_fixed_does_on_fewer_tokens(ranks):
    found = ranks[2].first(in_tokens, "layout", QUICK)
    assert max(found["2 ranks: largest relative difference from fixed's loss"]) < 1e-5
    assert found["2 ranks: speed over fixed"][0] > 1


def test_sharing_saves_the_repeated_tokens_and_keeps_the_gradient(ranks):
    found = ranks[2].first(in_tokens, "prefixes", QUICK)
    # A rank has one prompt of 32 tokens, and its answers of 12 to 19.
    assert found["8 answers to a prompt: speed"] == [(8 * 32 + 124) / (32 + 124)]
    assert found["no shared prefix: speed"] == [1, 1]
    assert found["each answer with its history: speed"][0] > 1.3
    assert max(found[name][0] for name in found if "gradient" in name) < 1e-5


@isolated
def race_in_tokens(name, folder):
    with contextlib.chdir(folder):
        return in_tokens(name, QUICK)


def test_the_race_counts_each_loops_tokens_once(ranks, tmp_path):
    """No loop pads, so on two ranks each trains two tokens for each tick of a rank's clock."""
    found = ranks[2].first(race_in_tokens, "pretraining", tmp_path)
    assert next(iter(found.values())) == [2] and found["speed over a plain loop"] == [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.variant
def test_trl_trains_the_same_packs_with_either_head(ranks, tmp_path):
    found = ranks[2].first(race_in_tokens, "sft", tmp_path)
    assert 1.5 < next(iter(found.values()))[0] <= 2
    assert found["speed over TRL"] == found["speed over TRL with d3ds's head"]
    assert 0.75 < found["speed over TRL"][0] < 1.1
    assert not list(tmp_path.iterdir())


@pytest.mark.variant
def test_shared_prompts_give_trls_gradient_from_fewer_positions(ranks, tmp_path):
    found = ranks[1].first(race_in_tokens, "pairs", tmp_path)
    assert found["pairs in a pass with which TRL is fastest"] == [1]
    for name in ("layout auto", "share_prefixes"):
        assert found[f"{name}: speed over TRL"] == found[f"{name}: TRL's positions over its own"]
        assert found[f"{name}: speed over TRL"][0] > 1.3
        assert found[f"{name}: time saved over positions saved"] == [1]
        assert found[f"{name}: relative difference from TRL's gradient"][0] < 1e-5
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("records", "error"),
    [
        ({"prompt": "a"}, "it should be a JSON list"),
        ([{"prompt": "a", "chosen": "b"}], "record 1 should have"),
        ([{"prompt": [{"role": "user"}], "chosen": "b", "rejected": "c"}], "record 1 should have"),
    ],
)
def test_a_file_that_holds_no_pairs_is_refused(tmp_path, records, error):
    (path := tmp_path / "pairs.json").write_text(json.dumps(records))
    with pytest.raises(D3dsError, match=f"pairs.json: {error}"):
        run_here("pairs", Options(pairs=str(path)))


def test_memory_names_its_shards_and_each_estimator(ranks):
    found = by_name(ranks[2].first(run_here, "memory", Options(quick=True, estimators=("adam",))))
    assert list(found) == [
        "2 rank(s), fp32 shards of 0 MB: plain training's peak above rest, in shards",
        "2 rank(s), fp32 shards of 0 MB: adam's peak above that, in shards",
    ]


@pytest.mark.variant
def test_the_estimate_of_memory_is_near_the_peak(ranks):
    [figure] = ranks[2].first(run_here, "sizing", QUICK)
    assert 0.8 < figure["median"] < 1.25


def test_the_grid_of_estimates(ranks):
    options = Options(quick=True, estimators=("lookahead", "adam"))
    found = by_name(ranks[1].first(run_here, "estimates", options))
    assert found["lookahead: all cells"] == pytest.approx([1, 1])
    cells = [
        found[f"adam: after 2 steps, {s}, 3 batches of 2"] for s in ("all sources", "one source")
    ]
    assert found["adam: all cells"] == [*cells[0], *cells[1]]
    assert found["adam: worst cell"] == min(cells)


def test_the_synthetic_run_has_the_spikes_that_were_planted(tmp_path):
    worst = write_spiky_run(tmp_path, 2000)
    found = [json.loads(line)["steps"] for line in cli("spikes", tmp_path).splitlines()]
    assert worst in found[0]
    assert {step for steps in found for step in steps} >= {250, 750, 1250, 1750}


def test_the_layout_is_near_the_least_on_real_conversations(tmp_path, shared_data):
    data = {"train": f"{shared_data}/sft/*", "valid": [], "seq_len": 2048}
    [stage] = Job(load_config(write_config(tmp_path, data=data)), ranks=1).listed
    layouts, generator = (
        [Layout(mode, 4096) for mode in ("unpadded", "fixed")],
        np.random.default_rng(0),
    )
    for ranks in (8, 64):
        least, spent = 0, np.zeros(2)
        for _ in range(50):
            sizes = stage.corpus.lengths(generator.choice(len(stage.corpus), 8 * ranks, False))
            costs = layouts[0].costs(*sizes.T)
            least += max(costs.sum(), ranks * costs.max())  # an even share, or the dearest sample
            spent += [it.work(sizes, it.arrange(sizes, ranks, 8)).cost_of_slowest for it in layouts]
        assert 1 <= spent[0] / least <= 1.05 < spent[1] / least


@pytest.mark.slow
def test_the_estimators_and_the_sketch_are_as_faithful_as_documented(ranks, shared_data):
    data = f"data.train={shared_data}/pretrain/*.train.jsonl"
    options = Options(overrides=(data,), estimators=("hutchinson", "secant"))
    found = by_name(ranks[1].first(estimators.fidelity, options, seeds=1))
    hutchinson, secant = (
        np.mean(found[f"{name}: cosine with the exact look-ahead"]) for name in options.estimators
    )
    assert secant > hutchinson >= 0.65
    assert secant >= 0.85
    assert found["the block hash: error of inner products over a dense Gaussian's"][
        0
    ] == pytest.approx(1, abs=0.1)
