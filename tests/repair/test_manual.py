"""The commands of docs/incident.md, and the recipe of docs/amending.md, do what the pages say."""

import contextlib
import json
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import pytest

from tests.support.neighbours import isolated
from tests.support.pages import as_shown, assert_fits_phones, changes_in, chart_of, curve, place_of
from tests.support.ranks import ROOT
from tests.support.runs import cli, metrics_of, samples_of, train_in

STEP, SFT_STEP = 47, 47


@isolated
def run_script(folder, arguments):
    with contextlib.chdir(folder), mock.patch("sys.argv", arguments):
        runpy.run_path(arguments[0])


@pytest.fixture
def follow(ranks, tmp_path, monkeypatch):
    """Writes a text's files and runs its commands. Returns what each command printed."""

    def launch(module, arguments, size):
        """On the ranks that the tests share, which saves their start-up."""
        config, *flags = arguments
        overrides = [flag.removeprefix("--set=") for flag in flags if flag != "--amend"]
        log = ranks[size].first(
            train_in, tmp_path, *overrides, config=config, amend="--amend" in flags
        )
        assert "finished" in log, log
        return 0

    def follow(text):
        printed = []
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language != "sh":
                Path(block.split()[1]).write_text(block)
                continue
            for line in block.replace("\\\n", "").splitlines():
                command, _, target = line.partition(" > ")
                program, *arguments = shlex.split(command)
                if program == "python":
                    ranks[1].run(run_script, tmp_path, arguments)
                elif target:
                    Path(target).write_text(cli(*arguments))
                else:
                    printed.append(cli(*arguments))
        return printed

    monkeypatch.setattr("d3ds.train.launcher.launch", launch)
    monkeypatch.setattr("d3ds.train.launcher.gpu_count", lambda: 0)
    monkeypatch.chdir(tmp_path)
    return follow


def section(page, heading):
    return (ROOT / "docs" / page).read_text().split(f"## {heading}")[1].split("\n## ")[0]


def read(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_repaired(run, junk):
    steps = samples_of(Path(run))
    assert list(map(len, steps)) == [6] * 40 + [8] * 30
    assert len({sample for step in steps for sample in step} - {junk}) == 480


def test_the_incident_is_traced_and_repaired(follow, tmp_path, open_page):
    page = (ROOT / "docs" / "incident.md").read_text().split("## In Trainer and TRL")[0]
    _, shown, _, shown_later, checked, _ = follow(page)

    [blamed] = read(Path("exclude.jsonl").read_text())
    junk = {"file": str(tmp_path / "sums.jsonl"), "line": 105}
    assert blamed.items() >= (junk | {"step": STEP}).items()
    assert max(read(shown), key=lambda sample: sample["loss"])["documents"] == [junk]
    assert shown_later == shown
    assert "from step 41 on" in checked
    assert not any(entry.items() >= junk.items() for entry in read(Path("left.jsonl").read_text()))
    assert_repaired("runs/sums", blamed["sample"])
    assert_the_report_tells_the_repair(tmp_path / "runs" / "sums", open_page)
    assert_the_report_shows_what_was_set_aside(tmp_path / "runs/sums/rewound/1", open_page)


def assert_the_report_tells_the_repair(run, open_page):
    page = open_page(run / "report.html", "repaired")
    summary, (rewound, amended) = page.inner_text("#summary"), changes_in(page)
    assert "It was rewound 1 time and amended 1 time." in summary
    assert "A batch held 6 or 8 samples of up to 34 tokens. It ran on 1 CPU process." in summary
    assert rewound.startswith("After step 40: It was rewound to here from step 70.")
    assert amended == (
        "After step 40: It was amended: the source differences was added; the weights became 4 for "
        "sums.jsonl, 3 for products.jsonl and 1 for differences.jsonl; train.batch_size went from "
        "6 to 8; data.exclude leaves out 1 passage, where it left out none."
    )
    chart, (x, _) = chart_of(page, "Training loss"), place_of(page, "Training loss", 40, 70)
    assert chart.locator(".marks span").inner_text() == "rewound, amended"
    for kind in ("rewind", "amendment"):
        assert chart.locator(f".{kind}").bounding_box()["x"] == pytest.approx(x, abs=1)
    assert curve(page, "Training loss", "all sources") == as_shown(metrics_of(run), "loss")
    abandoned = metrics_of(run / "rewound" / "1")[40:]
    assert curve(page, "Training loss", "set aside in rewound/1") == as_shown(abandoned, "loss")
    assert not page.locator("#diverged, #problems").count()
    assert_fits_phones(page)


def assert_the_report_shows_what_was_set_aside(aside, open_page):
    page, metrics = open_page(Path(cli("report", aside).strip()), "set-aside"), metrics_of(aside)
    assert page.inner_text("#aside").startswith("Steps 41 to 70 were set aside")
    assert "A batch held 6 samples" in page.inner_text("#summary")
    assert curve(page, "Training loss", "all sources") == as_shown(metrics, "loss")
    assert f"the loss rose to {metrics[STEP - 1]['loss']:.4g}" in page.inner_text(f"#spike-{STEP}")
    assert "sums.jsonl:105" in page.text_content(f"#spike-{STEP}")
    assert sum(map(int, page.locator("#sources td:nth-child(2)").all_inner_texts())) == 30 * 6
    assert not page.locator("#problems, #changes").count()
    assert [entry["steps"] for entry in read(cli("spikes", aside))] == [[STEP]]


def test_so_it_is_in_trl(follow, tmp_path, open_page):
    follow(section("incident.md", "1. ").split("```yaml")[0] + "```sh\npython make_data.py\n```")
    shown, shown_later = follow(section("incident.md", "In Trainer and TRL"))

    [blamed] = read(Path("exclude-sft.jsonl").read_text())
    text = read(Path("sums.jsonl").read_text())[104]["text"] + "\n"
    junk = {"source": "old", "index": 104, "text": text}
    assert blamed.items() >= (junk | {"step": SFT_STEP}).items()
    assert max(read(shown), key=lambda sample: sample["loss"]).items() >= junk.items()
    assert shown_later == shown
    assert not any(e["index"] == 104 for e in read(Path("left-sft.jsonl").read_text()))
    assert_repaired("runs/sft", blamed["sample"])
    stored = b"".join(p.read_bytes() for p in Path("runs/sft").rglob("*") if p.is_file())
    assert text[:20].encode() not in stored

    page = open_page(tmp_path / cli("report", "runs/sft").strip(), "repaired-trl")
    rewound, amended = changes_in(page)
    assert rewound.startswith("After step 40: It was rewound to here from step 70.")
    assert re.match(r"After step 40: It was amended: .*batch_size .*from 6 to 8", amended)
    size = 16 * (100 + 1024) + 12 * 16 * 16 + 13 * 16 + 2 * 16
    assert f"a model of {size / 1000:.4g}k parameters" in page.inner_text("#summary")
    assert "A batch held 6 or 8 samples." in page.inner_text("#summary")
    assert "came from the policy balance" in page.inner_text("#summary")
    page = open_page(Path(cli("report", "runs/sft/rewound/1").strip()))
    assert page.inner_text("#aside").startswith("Steps 41 to 70 were set aside")
    assert "Index 104, of old" in page.text_content(f"#spike-{SFT_STEP}")


def test_one_level_run_has_several_anneals(follow, tmp_path, open_page):
    follow(section("incident.md", "1. ").split("```yaml")[0] + "```sh\npython make_data.py\n```")
    follow(section("amending.md", "One long run, and several anneals"))

    long = samples_of(Path("runs/long"))
    for name, start, stop in [("short", 20, 25), ("sums", 40, 50)]:
        steps, rates = samples_of(Path("runs", name)), metrics_of(Path("runs", name))
        assert steps[:start] == long[:start]
        assert len({sample for step in steps for sample in step}) == 6 * stop
        falling = [0.02 * (stop - step) / (stop - start) for step in range(start, stop + 1)]
        assert [line["lr"] for line in rates if line["step"] >= start] == pytest.approx(falling)
    assert sum(sample < 300 for step in steps[40:] for sample in step) == pytest.approx(50, abs=1)

    page = open_page(tmp_path / "runs" / "short" / "report.html", "branch")
    branched, changed = changes_in(page)
    assert branched.startswith(f"After step 20: It branched from {tmp_path / 'runs' / 'long'},")
    assert re.search(r"^After step 20: .*train.steps went from \d+ to 25", changed)
    assert (
        chart_of(page, "Learning rate").locator(".marks span").inner_text() == "branched, changed"
    )
