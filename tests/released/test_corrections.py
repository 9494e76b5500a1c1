"""Runs of the releases on files that give other tokens today.

Both read `odd/twice.jsonl` again from its archive, trained on the validation file beside it, and
made an end token of that token's text in the conversations of `flagged.jsonl`.
"""

import re
import shutil

import numpy as np
import pytest

import d3ds
from d3ds.errors import D3dsError
from d3ds.run.settings import read_settings
from tests.released import cases
from tests.released.cases import FIRST, RELEASES, SECOND, unpack
from tests.released.test_stored_runs import last_checkpoint, shown
from tests.support.runs import cli, snapshot, train_in, write_config, write_text


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draws_by_source(run):
    """In training order, each numbered within its source. The corrected follow the uncorrected."""
    draws, terms = {}, read_settings(run)
    for entry in cases.ledger(run):
        sources = terms[entry.get("stage", "")][-1].sources
        starts = np.cumsum([0, *(source.samples for source in sources)])
        for sample in entry["samples"]:
            number = np.searchsorted(starts, sample, side="right") - 1
            name = sources[number].name
            draws.setdefault(name, []).append(int(sample - starts[number]))
    return draws


@pytest.mark.parametrize(("release", "has_cache"), [(FIRST, True), (FIRST, False), (SECOND, False)])
def test_a_run_stops_and_goes_on_with_the_corrected_tokens(release, has_cache, ranks, tmp_path):
    expected, run = unpack(release, "misread", tmp_path), tmp_path / "run"
    if not has_cache:
        shutil.rmtree(tmp_path / "cache")
    step, before = last_checkpoint(run), snapshot(run)

    refusal = ranks[1].first(train_in, tmp_path)
    assert "'twice' gives other tokens" in refusal
    assert "'held' is no longer read" in refusal
    assert "'flagged'" in refusal
    assert ("'prose'" in refusal) == (release == FIRST and not has_cache)  # nothing vouches for it
    assert f"Add --amend to take that from step {step + 1} on" in refusal
    assert snapshot(run) == before

    assert "finished" in ranks[1].first(train_in, tmp_path, amend=True)
    assert cases.ledger(run)[:step] == expected[:step]
    draws, sizes = (
        draws_by_source(run),
        {s.name: s.samples for s in read_settings(run)[""][-1].sources},
    )
    for name in ("prose", "flagged", "twice"):
        # With another number of samples, the corrected source is read from its start.
        earlier = draws.get(f"{name} (uncorrected)", []) if name != "twice" else []
        turns = np.bincount(earlier + draws[name], minlength=sizes[name])
        assert turns.min() == 2
        assert (turns - 2).sum() < 4  # the last batch is filled from a third epoch
    later = d3ds.open_run(run).ledger_sources[step:]
    assert "held" not in {list(sizes)[number] for number in later.ravel()}
    assert "already finished" in ranks[1].first(train_in, tmp_path)
    cli("report", run)
    cli("spikes", run)
    assert all(entry["text"] for entry in shown(run, step + 1))

    write_text(tmp_path / "prose.jsonl", "abc ", 200)
    assert "'prose' has been edited" in ranks[1].first(train_in, tmp_path, amend=True)


@pytest.mark.parametrize("release", RELEASES)
def test_a_corrected_source_goes_on_through_the_stages_that_replay_it(release, ranks, tmp_path):
    expected, run = unpack(release, "misread-stages", tmp_path), tmp_path / "run"
    log = ranks[1].first(train_in, tmp_path, amend=True)
    assert "'flagged' " in log
    assert "'questions'" not in log.partition("amending the run")[0]
    assert "finished 19 steps" in log
    draws = draws_by_source(run)
    flagged = draws["flagged (uncorrected)"] + draws["flagged"]
    assert len(draws["flagged (uncorrected)"]) < 24 < len(flagged)
    assert len(flagged) + len(draws["questions"]) == 4 * len(expected)
    assert abs(len(flagged) - 3 * 4 - 16 * 2) < 4  # its own stage and half of the next, to a batch
    assert np.ptp(np.bincount(flagged, minlength=24)) <= 1
    assert np.ptp(np.bincount(draws["questions"], minlength=20)) <= 1


@pytest.mark.parametrize("release", RELEASES)
def test_show_gives_the_text_that_was_trained_or_none(release, ranks, tmp_path):
    unpack(release, "misread-stages", tmp_path)
    run = tmp_path / "run"

    def first_step():
        try:
            return [entry["text"] for entry in shown(run, 1)]
        except D3dsError as error:
            return str(error)

    before = first_step()
    # Only the second release recorded where its tokens lie in the cache.
    assert isinstance(before, list) if release == SECOND else "gave it other tokens" in before
    ranks[1].first(train_in, tmp_path, "stages.1.train.steps=6", amend=True)
    assert first_step() == before
    shutil.rmtree(tmp_path / "cache")
    assert "an earlier d3ds gave it other tokens" in first_step()


def test_a_source_is_corrected_under_an_order_by_scores(ranks, tmp_path):
    order, train = {"method": "sort", "score": "compression"}, {"steps": 2}
    write_config(tmp_path, order=order, train=train, deepspeed="zero0")
    assert "finished" in ranks[1].first(train_in, tmp_path)
    record = tmp_path / "run" / "run.json"  # as if an earlier d3ds had read the file otherwise
    record.write_text(re.sub(r'"tokens_version": \d+', '"tokens_version": 0', record.read_text()))
    write_text(tmp_path / "data" / "digits.train.jsonl", "01", 17)
    log = ranks[1].first(train_in, tmp_path, "train.steps=8", amend=True)
    assert "'digits' gives other tokens" in log and "finished 8" in log
    draws = draws_by_source(tmp_path / "run")
    digits = draws.get("digits (uncorrected)", []) + draws["digits"]
    assert len(set(digits)) + len(set(draws["letters"])) == 8 * 4


def test_a_rewind_to_before_the_correction_asks_for_it_again(ranks, tmp_path):
    unpack(FIRST, "misread", tmp_path)
    run, kept = tmp_path / "run", "train.keep_checkpoints=99"
    ranks[1].first(train_in, tmp_path, kept, amend=True)
    ledger = cases.ledger(run)
    cli("rewind", run, "--step", 6)
    assert "'twice' gives other tokens" in ranks[1].first(train_in, tmp_path, kept)
    assert "finished" in ranks[1].first(train_in, tmp_path, kept, amend=True)
    assert cases.ledger(run) == ledger
