"""Reports of real runs, in a real browser."""

import json
import shutil

import numpy as np
import pytest
import zarr

from d3ds.bench.report import write_long_run
from d3ds.errors import D3dsError
from d3ds.report.page import write_report
from tests.support.runs import cli, metrics_of, summary_of, train_on_rank, write_config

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
    write_report(folder / "run", folder / "going.html")
    ranks[1].run(train_on_rank, config)
    return folder / "run", trained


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
    text = open_page(staged[0].parent / "going.html").inner_text("#summary")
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
    page.select_option("#matrix select", label="late, window 1")
    store = zarr.open_group(staged[0] / "sketches.zarr" / "late", mode="r")
    advantage, order = store["advantage"][1], store["order"][1]
    wanted = [advantage, advantage[np.ix_(order, order)]]
    for canvas, matrix in zip(page.locator("canvas.matrix").all(), wanted, strict=True):
        shown = np.reshape(canvas.evaluate(SIGNS), (4, 4)) / 255
        np.testing.assert_allclose(shown, matrix / abs(advantage).max(), atol=0.02)
    assert page.inner_text("#matrix output").startswith("Steps 17 to 20:")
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


def test_100_000_windows_fit_in_5_mb(open_page, tmp_path):
    write_long_run(tmp_path, 100_000, steps_per_line=120)
    cli("report", tmp_path, "--window", 54_321)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    page = open_page(tmp_path / "report.html", "long")
    page.select_option("#matrix select", label="window 54321")
    assert page.inner_text("#matrix output").startswith("Steps 3,259,261 to 3,259,320:")
    assert "Of 100,000 windows, none fell back" in page.inner_text("#trust")
    assert "Cyclic triples: 0.25" in page.inner_text("#trust")  # the matrix is noise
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
