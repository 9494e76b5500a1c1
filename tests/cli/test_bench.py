"""The benchmarks run and report. What they find about time is never asserted."""

import json

import numpy as np
import pytest

from d3ds.bench import fidelity
from d3ds.bench.figures import Options
from d3ds.bench.suite import run_here
from tests.support.runs import cli


def by_name(figures):
    return {figure["name"]: figure for figure in figures}


def test_the_command_prints_a_table_and_writes_json(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = cli(
        "bench", "sketch", "solvers", "balance", "store", "report", "--quick", "--json", "out.json"
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["hardware"]["processor"] in shown
    for figures in report["benchmarks"].values():
        assert all(f["name"] in shown and f["p10"] <= f["median"] <= f["p90"] for f in figures)
    assert report["benchmarks"]["sketch"][0]["median"] < 1e-4  # the error against the reference


@pytest.mark.parametrize("name", ["step", "memory"])
def test_the_benchmarks_on_ranks(ranks, name):
    figures = ranks[2].first(run_here, name, Options(quick=True, estimators=("secant",)))
    assert "secant" in figures[1]["name"]
    assert all(np.isfinite(figure["samples"]).all() for figure in figures)


def measure_fidelity(ranks, shared_data, **keywords):
    """The cosines of `hutchinson` and `secant`, window by window, and the hash's error."""
    data = f"data.train={shared_data}/pretrain/*.train.jsonl"
    options = Options(overrides=(data,), estimators=("hutchinson", "secant"))
    found = by_name(ranks[1].first(fidelity.run, options, **keywords))
    return (
        found["hutchinson: cosine with the exact look-ahead"]["samples"],
        found["secant: cosine with the exact look-ahead"]["samples"],
        found["the block hash: error of inner products over a dense Gaussian's"]["mean"],
    )


@pytest.mark.slow
def test_fidelity_meets_its_targets(ranks, shared_data):
    hutchinson, secant, hash_error = measure_fidelity(ranks, shared_data)
    assert np.mean(hutchinson) >= 0.65
    assert np.mean(secant) >= 0.85
    assert hash_error < 1.1


def test_the_estimators_follow_the_look_ahead_on_one_model(ranks, shared_data):
    """The targets are for a mean of 5 models. One model varies more, also from CPU to CPU.

    Each of the 5 clears these bounds. Unpooled curvature, at about 0.3, would not.
    """
    hutchinson, secant, hash_error = measure_fidelity(ranks, shared_data, seeds=1)
    assert np.median(hutchinson) >= 0.55
    assert np.median(secant) >= 0.75
    assert hash_error < 1.1
