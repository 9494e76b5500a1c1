"""Reports of real runs, in a real browser."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import zarr

from d3ds.errors import D3dsError
from d3ds.report.page import write_report
from d3ds.store.log import Commit
from d3ds.store.writer import StoreWriter
from tests.support.long_run import write_long_run
from tests.support.runs import (
    cli,
    metrics_of,
    samples_of,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
)

HOSTILE = "</script><img src=x onerror=alert(1)>{{7*7}}\"'&"
SIGNS = """(canvas) => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Array.from({length: data.length / 4}, (_, n) =>
        Math.sign(data[4 * n + 2] - data[4 * n]) * data[4 * n + 3]);
}"""


@pytest.fixture(scope="module")
def staged(ranks, tmp_path_factory):
    """Two stages. It is reported on after a crash, and again when it has finished."""
    folder = tmp_path_factory.mktemp("report")
    sources = [{"path": f"{folder}/data/letters.train.jsonl", "name": HOSTILE}]
    sources.append(f"{folder}/data/digits.train.jsonl")
    config = write_config(
        folder,
        data={"train": sources},
        train={"steps": 12, "eval_every": 4},
        schedule={"window": 4, "estimator": "fisher"},
        stages=[{"name": "early"}, {"name": "late", "train": {"steps": 10}}],
        deepspeed="zero0",
    )
    ranks[1].run(train_on_rank, config, crash_at=45)
    with (folder / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 99, "lo')
    with (folder / "run" / "timeline.jsonl").open("a") as timeline:
        timeline.write('{"event": "clo')
    trained = (folder / "run" / "metrics.jsonl").read_text().count("\n")
    in_ledger = len(samples_of(folder / "run"))  # it is ahead while a step is validated
    write_report(folder / "run", folder / "going.html")
    ranks[1].run(train_on_rank, config)
    return folder / "run", trained, in_ledger


def test_the_first_screen_says_what_was_run_and_what_it_cost(staged, open_page):
    run, summary = staged[0], summary_of(staged[0])
    page = open_page(run / "report.html", "run")
    text = page.inner_text("#summary")
    assert f"22 steps ({summary['tokens']:,} tokens) on {HOSTILE} and digits" in text
    assert f"loss was {summary['valid_loss']:.4f} at step 22" in text
    assert f"({summary['schedule_seconds'] / summary['train_seconds']:.0%}) was spent" in text
    assert "restarted 1 time." in text
    assert "Not known. One run cannot show that" in text
    assert page.inner_text("#summary code") == "d3ds compare"
    box = page.locator("#summary").bounding_box()
    assert box["y"] + box["height"] < 720
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200


def test_a_run_that_is_still_going(staged, open_page):
    page = open_page(staged[0].parent / "going.html")
    text, samples = page.inner_text("#summary"), page.locator("#sources td:nth-child(2)")
    assert sum(map(int, samples.all_inner_texts())) == 4 * staged[2]
    drawn = page.get_attribute("[aria-label='Gradient norm'] polyline", "points")
    assert len(drawn.split()) == staged[1]
    assert 12 < staged[1] < 22
    assert f"for {staged[1]} steps" in text
    assert "It is not finished." in text


def test_the_loss_curves_and_their_marks_are_where_the_metrics_say(staged, open_page):
    page, metrics = open_page(staged[0] / "report.html"), metrics_of(staged[0])
    chart = page.locator("[aria-label='Training loss']")
    drawn = chart.locator(".ink polyline").get_attribute("points")
    across, up = np.array([pair.split(",") for pair in drawn.split()], float).T
    assert np.corrcoef(up, [line["loss"] for line in metrics])[0, 1] < -0.9999
    assert float(chart.locator("line.stage").last.get_attribute("x1")) == across[12 - 1]
    restart = chart.locator("line.restart").get_attribute("x1")
    assert float(restart) == across[staged[1] // 2 * 2 - 1]
    assert chart.locator("polyline title").all_text_contents() == [HOSTILE, "digits", "all sources"]
    tips = page.locator("[aria-label='Validation loss'] circle title").all_text_contents()
    assert f"digits: {metrics[7]['valid']['digits']['loss']:.4g} at 8" in tips


def test_the_chosen_windows_matrix_is_the_stores(staged, open_page):
    page = open_page(staged[0] / "report.html")
    page.select_option("#matrix select", label="late, window 2")
    store = zarr.open_group(staged[0] / "sketches.zarr" / "late", mode="r")
    advantage, order = store["advantage"][2], store["order"][2]
    wanted = [advantage, advantage[np.ix_(order, order)]]
    for canvas, matrix in zip(page.locator("canvas.matrix").all(), wanted, strict=True):
        shown = np.reshape(canvas.evaluate(SIGNS), (4, 4)) / 255
        np.testing.assert_allclose(shown, matrix / abs(advantage).max(), atol=0.02)
    assert page.inner_text("#matrix output").startswith("Steps 18 to 21:")
    assert page.locator("#trust figure").count() == 4
    parts = page.locator("#time .name").all_text_contents()
    assert parts[:5] == ["training", "probes", "sketching", "solving", "store"]


def test_a_store_alone_with_damage(staged, open_page, tmp_path):
    store = shutil.copytree(staged[0] / "sketches.zarr" / "early", tmp_path / "own.zarr")
    (store / "advantage" / "c.1.0.0").write_bytes(b"rot")
    assert cli("report", store).strip() == str(tmp_path / "own.html")
    page = open_page(tmp_path / "own.html", "store")
    assert "A loop outside d3ds trained 12 steps of 4 samples" in page.inner_text("#summary")
    assert "c.1.0.0 is truncated or corrupt" in page.inner_text("#problems")
    assert "window 1" not in page.locator("#matrix option").all_text_contents()


def test_fallbacks_are_named(staged, open_page, tmp_path):
    run = shutil.copytree(staged[0], tmp_path / "run")
    from dataclasses import replace

    from d3ds.store.reader import Store

    log = Store(run / "sketches.zarr" / "late").log
    log.append(replace(log.read(1), fallback="the probe's gradient is not finite"))
    text = open_page(write_report(run)).inner_text(".fallback")
    assert text.endswith("as the probe's gradient is not finite: late, window 1.")


@pytest.fixture(scope="module")
def twenty(ranks, tmp_path_factory):
    """Twenty sources of uneven conversations, which are padded."""
    folder = tmp_path_factory.mktemp("twenty")
    names = [HOSTILE, *(f"source number {number}" for number in range(19))]
    sources = [
        {"path": write_chats(folder / f"{seed}.jsonl", 9, seed), "name": name}
        for seed, name in enumerate(names)
    ]
    config = write_config(
        folder,
        data={"train": sources, "valid": [], "seq_len": 96},
        train={"steps": 60, "checkpoint_every": 500, "layout": "fixed"},
        schedule={"window": 15, "estimator": "fisher", "sketch_dim": 4},
        deepspeed="zero0",
    )
    assert "finished" in ranks[1].first(train_on_rank, config)
    return folder / "run", names


def test_twenty_sources_can_be_read(twenty, open_page):
    page = open_page(twenty[0] / "report.html", "twenty")
    grid = page.locator("[aria-label='Influence between sources']")
    boxes = [label.bounding_box() for label in grid.locator("text.ink").all()]
    assert len(boxes) == 20
    assert all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))
    assert min(box["x"] for box in boxes) >= grid.bounding_box()["x"]
    assert grid.locator(".cell.first").count() == grid.locator(".cell.later").count() > 100
    assert sorted(page.locator("#sources .source").all_inner_texts()) == sorted(twenty[1])
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200


def test_the_measured_padding_and_waiting_are_told(twenty, open_page):
    text, summary = (
        open_page(twenty[0] / "report.html").inner_text("#summary"),
        summary_of(twenty[0]),
    )
    assert summary["padding"] > 1.1
    assert f"computed {summary['padding']:.2f} times its real tokens" in text
    assert f"cost {summary['waiting']:.2f} times the ranks' mean" in text


@pytest.mark.parametrize("agreement", [0.1, 0.9])
def test_halves_that_do_not_agree_are_warned_of(tmp_path, open_page, agreement):
    writer = StoreWriter(tmp_path / "own.zarr", {"window": 2, "batch_size": 1}, None)
    arrays = {"samples": [[0], [1]], "order": [0, 1], "advantage": [[0, 1.0], [-1, 0]]}
    arrays = {name: np.array(own) for name, own in (arrays | {"agreement": agreement}).items()}
    writer.append(Commit(0, 0, 2, "", {}, [], None, {}), arrays, {})
    writer.close()
    warnings = open_page(write_report(writer.root)).locator("#problems").all_inner_texts()
    assert ["do not agree (cosine 0.10)" in text for text in warnings] == [True] * (agreement < 0.5)


@pytest.mark.variant
def test_100_000_windows_fit_in_5_mb(open_page, tmp_path):
    write_long_run(tmp_path, 100_000, steps_per_line=120)
    cli("report", tmp_path, "--window", 54_321)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    page = open_page(tmp_path / "report.html", "long")
    page.select_option("#matrix select", label="window 54321")
    assert page.inner_text("#matrix output").startswith("Steps 3,259,261 to 3,259,320:")
    assert "Of 100,000 windows, none fell back" in page.inner_text("#trust")
    assert "Cyclic triples: 0.25" in page.inner_text("#trust")  # the matrix is noise
    assert "Estimated from 25,600 evenly spaced steps" in page.inner_text("#health")
    samples = page.locator("#sources td:nth-child(2)").all_inner_texts()
    assert sum(int(text.replace(",", "")) for text in samples) == pytest.approx(6e6 * 32)
    shutil.rmtree(tmp_path / "sketches.zarr")


def test_mistakes_are_named_and_write_nothing(staged, tmp_path):
    (tmp_path / "begun" / "compare").mkdir(parents=True)
    (tmp_path / "compare.json").write_text(json.dumps({"format_version": 1, "baseline": "a"}))
    for arguments, cause in [
        ([tmp_path / "nowhere"], "is not a d3ds run, sketch store or comparison"),
        ([tmp_path / "begun"], "is not finished"),
        ([tmp_path], "compare.json is damaged"),
        ([staged[0], "--window", 50], "--window 50"),
        ([staged[0], "--output", tmp_path / "no" / "page.html"], "cannot write"),
    ]:
        with pytest.raises(D3dsError, match=cause):
            cli("report", *arguments)
    assert not list(tmp_path.rglob("*.html*"))
