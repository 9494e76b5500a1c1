"""Reports of real runs, in a real browser."""

import json
import re
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import zarr

from d3ds.bench.spikes import write_spiky_run
from d3ds.errors import D3dsError
from d3ds.report.influence import source_influence
from d3ds.report.page import write_report
from d3ds.report.windows import read_windows
from d3ds.report.words import padding_and_waiting
from d3ds.run.timeline import read_timeline
from d3ds.store.log import Commit
from d3ds.store.reader import Store
from d3ds.store.writer import StoreWriter
from tests.released.cases import FIRST, SECOND, unpack
from tests.support.long_run import write_long_run
from tests.support.pages import (
    as_shown,
    assert_fits_phones,
    changes_in,
    chart_of,
    curve,
    number,
    place_of,
    readouts,
)
from tests.support.runs import (
    cli,
    metrics_of,
    samples_of,
    summary_of,
    train_on_rank,
    weights_of,
    write_chats,
    write_config,
)

HOSTILE = "</script><img src=x onerror=alert(1)>{{7*7}}\"'&"
SIGNS = """(canvas) => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return Array.from({length: data.length / 4}, (_, n) =>
        Math.sign(data[4 * n + 2] - data[4 * n]) * data[4 * n + 3]);
}"""
# The mean height of the black curve on the canvas, at each step but the last.
INK = """(chart, end) => {
    const canvas = chart.querySelector("canvas");
    const {offsetLeft, offsetWidth} = chart.querySelector(".u-over");
    const copy = new OffscreenCanvas(canvas.width, canvas.height);
    const pen = copy.getContext("2d", {willReadFrequently: true});
    pen.drawImage(canvas, 0, 0);
    return Array.from({length: end - 1}, (_, n) => {
        const x = Math.round(offsetLeft + offsetWidth * (n + 1) / end);
        const {data} = pen.getImageData(x, 0, 1, canvas.height);
        const rows = [...Array(canvas.height).keys()].filter((y) => data[4 * y + 3] > 200
            && Math.max(...data.slice(4 * y, 4 * y + 3)) < 60);
        return rows.reduce((a, b) => a + b) / rows.length;
    });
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
    assert f"of {sum(w.size for w in weights_of(run).values()) / 1000:.2f}k parameters" in text
    assert "A batch held 4 samples of up to 16 tokens. It ran on 1 CPU process." in text
    assert "restarted 1 time." in text
    assert "cosine" not in text
    assert "fisher" not in text
    assert "The policy was d3 (fisher, rsr)." in page.inner_text("#trust")
    assert "Not known. One run cannot show that" in text
    assert page.inner_text("#summary code") == "d3ds compare"
    box = page.locator("#summary").bounding_box()
    assert box["y"] + box["height"] < 720
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200
    assert re.search(r"Copyright .* Leon Sorokin\s.*\(MIT Licensed\)", page.content())


def test_a_run_that_is_still_going(staged, open_page):
    page = open_page(staged[0].parent / "going.html")
    text, samples = page.inner_text("#summary"), page.locator("#sources td:nth-child(2)")
    assert sum(map(int, samples.all_inner_texts())) == 4 * staged[2]
    assert len(readouts(page, "Gradient norm")) == staged[1]
    assert 12 < staged[1] < 22
    assert f"for {staged[1]} steps" in text
    assert "It is not finished." in text


def test_the_loss_curves_and_their_marks_are_where_the_metrics_say(staged, open_page):
    page, metrics = open_page(staged[0] / "report.html"), metrics_of(staged[0])
    assert curve(page, "Training loss", "all sources") == as_shown(metrics, "loss")
    by_source = [{"step": line["step"]} | line["train"] for line in metrics]
    assert curve(page, "Training loss", HOSTILE) == as_shown(by_source, HOSTILE)
    valid = curve(page, "Validation loss", "digits")
    assert valid[8] == pytest.approx(metrics[7]["valid"]["digits"]["loss"], rel=1e-4)
    chart, restart = chart_of(page, "Training loss"), staged[1] // 2 * 2
    heights = chart.evaluate(INK, 22)
    assert np.corrcoef(heights, [line["loss"] for line in metrics[:-1]])[0, 1] < -0.999
    for kind, step in [("stage", 12), ("restart", restart)]:
        x, _ = place_of(page, "Training loss", step, 22)
        assert chart.locator(f".{kind}").last.bounding_box()["x"] == pytest.approx(x, abs=1)
    assert chart.locator(".marks span").all_inner_texts() == ["early", "late"]
    told = changes_in(page)
    assert told[1] == f"After step 12: The stage late began, for 10 steps on {HOSTILE} and digits."
    assert told[2].startswith(f"After step {restart}: It was restarted on 20")


def test_a_curve_gives_its_value_to_the_mouse_a_finger_and_the_keys(staged, open_page):
    page, metrics = open_page(staged[0] / "report.html"), metrics_of(staged[0])
    chart = chart_of(page, "Training loss")

    def assert_shown(step):
        place, loss, *_ = chart.locator(".readout").inner_text().splitlines()
        assert place == f"step {step}"
        assert number(loss.split()[-1]) == pytest.approx(metrics[step - 1]["loss"], rel=1e-4)

    page.mouse.move(*place_of(page, "Training loss", 5, 22))
    assert_shown(5)
    page.mouse.move(0, 0)
    assert not chart.locator(".readout").inner_text()
    assert_fits_phones(page)
    page.touchscreen.tap(*place_of(page, "Training loss", 17, 22))
    assert_shown(17)
    plot, values = (chart.locator(part).bounding_box() for part in (".u-over", ".readout"))
    assert values["y"] >= plot["y"] + plot["height"]
    page.keyboard.press("ArrowLeft")
    assert_shown(16)
    page.keyboard.press("End")
    assert_shown(22)


def test_a_long_run_keeps_its_peaks_and_zooms_to_single_steps(tmp_path, open_page):
    worst, metrics = write_spiky_run(tmp_path, 12_000), metrics_of(tmp_path)
    page = open_page(write_report(tmp_path), "zoom")
    chart, losses = chart_of(page, "Training loss"), np.array([line["loss"] for line in metrics])
    pattern = r"steps (\S+) to (\S+)\nall sources: (\S+), highest (\S+) at (\S+)"
    read = 0
    for text in readouts(page, "Training loss"):
        first, last, mean, high, at = map(number, re.search(pattern, text).groups())
        own = losses[read : int(last)]
        assert (mean, high) == pytest.approx((own.mean(), own.max()), rel=2e-4)
        assert losses[int(at) - 1] == pytest.approx(own.max(), rel=2e-4)
        assert first == read + 1
        read = int(last)
    assert read == 12_000

    page.mouse.move(*place_of(page, "Training loss", worst - 500, 12_000))
    page.mouse.down()
    page.mouse.move(*place_of(page, "Training loss", worst + 500, 12_000), steps=3)
    page.mouse.up()
    for title in ("Training loss", "Gradient norm"):
        assert chart_of(page, title).locator("a.spike").count() in (1, 2, 3)
    page.mouse.move(*place_of(page, "Training loss", 1, 2))
    page.tap("#loss [aria-label='Zoom in']")
    chart.press("+")
    chart.press("ArrowRight")
    step, loss = re.match(
        r"step (\S+)\nall sources: (\S+)", chart.locator(".readout").inner_text()
    ).groups()
    assert number(step) == pytest.approx(worst, abs=40)
    assert number(loss) == pytest.approx(losses[int(number(step)) - 1], rel=1e-4)
    chart.press("0")
    assert chart.locator("a.spike").count() == page.locator("#spikes details").count() >= 24


def test_the_chosen_windows_matrix_is_the_stores(staged, open_page):
    page = open_page(staged[0] / "report.html")
    page.select_option("#matrix select", label="late, window 2")
    store = zarr.open_group(staged[0] / "sketches.zarr" / "late", mode="r")
    advantage, order = store["advantage"][2], store["order"][2]
    wanted = [advantage, advantage[np.ix_(order, order)]]
    for canvas, matrix in zip(page.locator("canvas.matrix").all(), wanted, strict=True):
        shown = np.reshape(canvas.evaluate(SIGNS), (4, 4)) / 255
        np.testing.assert_allclose(shown, matrix / abs(advantage).max(), atol=0.02)
    assert page.inner_text("#matrix .steps").startswith("Steps 18 to 21:")
    assert page.locator("#trust figure").count() == 4
    parts = page.locator("#time td:first-child").all_inner_texts()
    assert parts[:5] == ["training", "probes", "sketching", "solving", "store"]


def test_a_cell_gives_its_value_to_the_mouse_a_finger_and_the_keys(staged, open_page):
    page = open_page(staged[0] / "report.html")
    store = zarr.open_group(staged[0] / "sketches.zarr" / "early", mode="r")
    advantage, order = store["advantage"][0], store["order"][0]
    before, after = page.locator("#matrix .cells").all()
    side, largest = before.bounding_box()["width"] / 4, float(abs(advantage).max())

    def assert_shown(row, column):
        text = page.inner_text("#matrix output")
        assert text.startswith(f"Row batch {row + 1}, column batch {column + 1}: S is ")
        value = number(text.split("S is ")[1].split(", ")[0])
        assert value == pytest.approx(advantage[row, column], rel=0.01, abs=largest / 30_000)

    before.hover(position={"x": 2.5 * side, "y": 0.5 * side})
    assert_shown(0, 2)
    after.tap(position={"x": 0.5 * side, "y": 3.5 * side})
    assert_shown(order[3], order[0])
    after.press("ArrowUp")
    assert_shown(order[2], order[0])
    ends = [number(t.split()[0]) for t in page.locator("#matrix .scale span").all_inner_texts()]
    full = np.quantile(abs(advantage[np.triu_indices(4, 1)]), 0.95)
    assert ends == pytest.approx([-full, full], rel=0.01)


def test_after_back_the_picker_names_the_matrix_that_is_shown(staged, open_page):
    page = open_page(staged[0] / "report.html")
    page.select_option("#matrix select", label="late, window 2")
    drawn = page.locator("canvas.matrix").first.evaluate(SIGNS)
    page.goto("about:blank")
    page.go_back()
    assert page.inner_text("#matrix option:checked") == "late, window 2"
    assert page.input_value("#matrix input") == page.input_value("#matrix select")
    assert page.locator("canvas.matrix").first.evaluate(SIGNS) == drawn


def test_a_rewind_across_stages_and_its_report(staged, open_page, tmp_path):
    run, metrics = shutil.copytree(staged[0], tmp_path / "run"), metrics_of(staged[0])
    cli("rewind", run, "--step", 20)
    page = open_page(write_report(run))
    assert changes_in(page)[-1].startswith("After step 20: It was rewound to here from step 22.")
    assert curve(page, "Gradient norm", "set aside in rewound/1") == as_shown(
        metrics[20:], "grad_norm"
    )
    page = open_page(write_report(run / "rewound" / "1"), "staged-aside")
    assert page.inner_text("#aside").startswith("Steps 21 to 22 were set aside")
    assert sum(map(int, page.locator("#sources td:nth-child(2)").all_inner_texts())) == 2 * 4
    assert not page.locator("#problems").count()
    assert cli("show", run / "rewound" / "1", "--step", 22) == cli("show", staged[0], "--step", 22)


def test_a_store_alone_with_damage(staged, open_page, tmp_path):
    store = shutil.copytree(staged[0] / "sketches.zarr" / "early", tmp_path / "own.zarr")
    (store / "advantage" / "c.1.0.0").write_bytes(b"rot")
    assert cli("report", store).strip() == str(tmp_path / "own.html")
    page = open_page(tmp_path / "own.html", "store")
    assert re.search(
        r"outside d3ds trained 12 steps.*held 4 samples", page.inner_text("#summary"), re.S
    )
    assert "c.1.0.0 is truncated or corrupt" in page.inner_text("#problems")
    assert "window 1" not in page.locator("#matrix option").all_text_contents()


def test_fallbacks_are_named(staged, open_page, tmp_path):
    run = shutil.copytree(staged[0], tmp_path / "run")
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
    names, grid = page.locator("#influence .names span"), page.locator("#influence .cells")
    boxes, shown = [name.bounding_box() for name in names.all()], names.all_text_contents()
    assert sorted(shown) == sorted(twenty[1])
    assert all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))
    windows = read_windows(twenty[0], read_timeline(twenty[0]))
    row, column = (windows.fine_sources.index(shown[n]) for n in (1, 0))
    value = source_influence(windows.ordered).between[row, column]
    grid.press("ArrowDown")
    text = page.inner_text("#influence output")
    assert text.startswith(f"{shown[1]} {'before' if value > 0 else 'after'} {shown[0]}: ")
    assert number(text.split(": ")[-1].split(", ")[0]) == pytest.approx(value, rel=0.01)
    assert sorted(page.locator("#sources .source").all_inner_texts()) == sorted(twenty[1])
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200
    assert_fits_phones(page)


def test_the_measured_padding_and_waiting_are_told(twenty, open_page):
    text, summary = (
        open_page(twenty[0] / "report.html").inner_text("#summary"),
        summary_of(twenty[0]),
    )
    assert summary["padding"] > 1.1
    assert f"Padding added {100 * summary['padding'] - 100:.0f}% to the tokens" in text
    assert "busiest" not in text  # one process waits for no other
    told = padding_and_waiting(summary | {"waiting": 1.25}, [{"ranks": 2}])
    assert told[0].endswith("the busiest process, which had 1.25 times the mean work.")


@pytest.mark.parametrize("agreement", [0.1, 0.9])
def test_halves_that_do_not_agree_are_warned_of(tmp_path, open_page, agreement):
    writer = StoreWriter(tmp_path / "own.zarr", {"window": 2, "batch_size": 1}, None)
    arrays = {"samples": [[0], [1]], "order": [0, 1], "advantage": [[0, 1.0], [-1, 0]]}
    arrays = {name: np.array(own) for name, own in (arrays | {"agreement": agreement}).items()}
    writer.append(Commit(0, 0, 2, "", {}, [], None, {}), arrays, {})
    writer.close()
    warnings = open_page(write_report(writer.root)).locator("#problems").all_inner_texts()
    assert ["do not agree (cosine 0.10)" in text for text in warnings] == [True] * (agreement < 0.5)


@pytest.mark.parametrize(
    ("release", "name", "told"),
    [
        (FIRST, "zero3-d3", []),
        (
            SECOND,
            "amended-pool",
            ["After step 5: It was amended: mix.weights.chats went from 1 to 3."],
        ),
    ],
)
def test_a_released_runs_report_opens(release, name, told, tmp_path, monkeypatch, open_page):
    monkeypatch.chdir(tmp_path)
    unpack(release, name, tmp_path)
    page, metrics = open_page(write_report(tmp_path / "run"), name), metrics_of(tmp_path / "run")
    name = "all sources" if told else "loss"  # the first run has one source
    assert curve(page, "Training loss", name) == as_shown(metrics, "loss")
    assert changes_in(page) == told
    assert not page.locator("#diverged").count()


def test_a_loss_that_stays_up_is_called_diverged(tmp_path, open_page):
    write_long_run(tmp_path, 1)
    lines = [line | {"loss": 9.0} if line["step"] > 40 else line for line in metrics_of(tmp_path)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    text = open_page(write_report(tmp_path)).inner_text("#diverged")
    assert re.match(r"This run has diverged. .* about 2.3\d* .* risen to about 9 by step 60", text)


@pytest.mark.variant
def test_100_000_windows_fit_in_5_mb(open_page, tmp_path):
    write_long_run(tmp_path, 100_000, steps_per_line=120)
    cli("report", tmp_path, "--window", 54_321)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    page = open_page(tmp_path / "report.html", "long")
    page.select_option("#matrix select", label="window 54321")
    assert page.inner_text("#matrix .steps").startswith("Steps 3,259,261 to 3,259,320:")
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
