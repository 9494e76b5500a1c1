"""A real run with three events: a bad document, a change of stage, and a jolt of the rate."""

import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import pytest

import d3ds
from d3ds.report.page import write_report
from tests.support.engines import logged_messages
from tests.support.pages import as_shown, curve, place_of
from tests.support.runs import (
    LLAMA,
    cli,
    metrics_of,
    summary_of,
    train_on_rank,
    write_config,
    write_records,
)

HOSTILE = "</pre><img src=x onerror=alert(1)>{{7*7}}\x1b[2J"
FIRST_STAGE, JOLT, PLANTED_LINE = 60, 105, 41


def write_words(path, vocabulary, planted=None):
    generator = random.Random(path.name)
    texts = [" ".join(generator.choices(vocabulary.split(), k=24)) for _ in range(110)]
    texts[PLANTED_LINE - 1] = planted or texts[PLANTED_LINE - 1]
    return write_records(path, [{"text": text} for text in texts])


def train_with(action, step, config):
    """Before the pass of that step, calls `action(engine)`."""
    import torch

    def act(module, inputs):
        if getattr(module, "global_steps", None) == step - 1 and torch.is_grad_enabled():
            action(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(act):
        return train_on_rank(config)


def jolt(engine):
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.5


def break_a_weight(engine):
    next(engine.module.parameters()).data.fill_(np.nan)


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("incident")
    animals = write_words(folder / "animals.jsonl", "cat dog eel hen cow bat ant elk", HOSTILE * 8)
    fruit = write_words(folder / "fruit.jsonl", "fig date lime plum pear kiwi")
    numbers = write_words(folder / "numbers.jsonl", "10 25 37 48 59 61 703")
    config = write_config(
        folder,
        model=LLAMA,
        data={"train": [animals, fruit], "valid": [fruit], "seq_len": 48},
        train={"steps": FIRST_STAGE, "batch_size": 8, "checkpoint_every": 500, "eval_samples": 8},
        schedule={"policy": "shuffle", "window": 20},
        stages=[{"name": "words"}, {"name": "numbers", "data": {"train": [numbers]}}],
        deepspeed="zero0",
    )
    assert "finished 120 steps" in ranks[1].first(train_with, jolt, JOLT, config)
    return folder / "run"


def spikes_of(run):
    with logged_messages() as messages:
        return list(map(json.loads, cli("spikes", run).splitlines())), messages


def test_only_the_planted_document_is_blamed(run):
    [entry], _ = spikes_of(run)
    place = {"file": str(run.parent / "animals.jsonl"), "line": PLANTED_LINE}
    assert entry | place | {"source": "animals"} == entry
    assert entry["text"].removesuffix("<|endoftext|>") in HOSTILE * 8
    for step in entry["steps"]:
        lines = cli("show", run, "--step", step).splitlines()
        assert any(place in json.loads(line)["documents"] for line in lines)
    assert entry["step"] in entry["steps"]


def test_the_jolt_is_not_the_data_and_the_new_stage_is_no_spike(run):
    losses = [line["loss"] for line in metrics_of(run)]
    assert losses[FIRST_STAGE] > losses[FIRST_STAGE - 1] + 2
    [entry], (_, *told) = spikes_of(run)
    *planted, jolted = told
    assert planted
    assert {int(line.split(":")[0].split()[1]) for line in planted} <= set(entry["steps"])
    assert jolted.split(":")[0].split()[1] == str(JOLT + 1)
    assert jolted.endswith("the cause is likely not the data.")


def test_the_step_that_ended_a_run_can_be_looked_at(ranks, tmp_path, open_page):
    schedule = {"policy": "shuffle"}
    config = write_config(tmp_path, train={"steps": 14}, schedule=schedule, deepspeed="zero0")
    assert "the loss is nan at step 13" in ranks[1].first(train_with, break_a_weight, 13, config)
    entries, said = spikes_of(tmp_path / "run")
    assert entries == []
    assert said[-1].startswith("Step 13: the loss rose to inf")
    assert len(cli("show", tmp_path / "run", "--step", 13).splitlines()) == 4
    page = open_page(write_report(tmp_path / "run"), "diverged")
    assert "has diverged. Its loss is not finite at step 13." in page.inner_text("#diverged")
    assert (
        page.locator("#diverged").bounding_box()["y"] < page.locator("#summary").bounding_box()["y"]
    )


def test_a_marked_spike_opens_to_its_text(run, open_page):
    [entry], page = spikes_of(run)[0], open_page(run / "report.html")
    chart = "[aria-label='Training loss']"
    mark = page.locator(f"{chart} a.spike").first
    step = int(mark.get_attribute("href").removeprefix("#spike-"))
    details = page.locator(f"#spike-{step}")
    assert step in entry["steps"]
    assert not details.locator("pre").is_visible()
    x, box = place_of(page, "Training loss", step, 120)[0], mark.bounding_box()
    assert box["x"] + box["width"] / 2 == pytest.approx(x, abs=1)
    mark.click()
    assert f"animals.jsonl:{PLANTED_LINE}, of animals" in details.inner_text()
    assert details.locator("pre").is_visible()
    text = details.locator("pre").inner_text().removesuffix("<|endoftext|>")
    assert set(text) & set("<>{")
    assert text in HOSTILE.replace("\x1b", "\\u001b") * 8
    assert page.locator("img").count() == 0
    assert "likely not the data" in page.inner_text(f"#spike-{JOLT + 1}")
    assert "has an advantage matrix to check. Of " in page.inner_text("#trust")


def test_a_link_to_a_spike_opens_it(run, open_page):
    page = open_page(run / "report.html", anchor=f"#spike-{JOLT + 1}")
    [details], first = page.locator("details[open]").all(), page.locator("details").first
    assert details.get_attribute("id") == f"spike-{JOLT + 1}"
    assert 0 <= details.bounding_box()["y"] + 1 < 720
    page.evaluate("(id) => location.hash = id", first.get_attribute("id"))
    first.locator("pre").wait_for(timeout=5000)


def test_each_heading_gives_the_peaks_of_its_steps(run):
    metrics, told = metrics_of(run), spikes_of(run)[1][1:]
    for line in told:
        first, *rest = map(int, re.findall(r"\d+", line.split(":")[0]))
        rises = re.findall(r"the (loss|gradient norm) rose to (\S+)(?: at step (\d+))?", line)
        assert rises
        for name, value, at in rises:
            values = [own["loss" if name == "loss" else "grad_norm"] for own in metrics]
            assert value == f"{values[int(at or first) - 1]:.4g}"
            assert float(value) >= float(f"{max(values[first - 1 : max([first, *rest])]):.4g}")


def test_the_health_is_what_the_metrics_and_the_ledger_say(run, open_page):
    page, metrics = open_page(run / "report.html", "incident"), metrics_of(run)
    for title, key in [("Learning rate", "lr"), ("Gradient norm", "grad_norm")]:
        assert curve(page, title, title.lower()) == as_shown(metrics, key)
    initial = curve(page, "Validation loss", "loss")[0]
    assert initial == pytest.approx(metrics[0]["initial"]["valid_loss"], rel=1e-4)
    opened = d3ds.open_run(run)
    drawn, rows = Counter(opened.ledger_sources.ravel().tolist()), []
    for source, samples in drawn.most_common():
        lines = (run.parent / f"{opened.sources[source]}.jsonl").read_text().splitlines()
        size = sum(len(json.loads(line)["text"]) + 1 for line in lines) // 48
        rows.append(f"{opened.sources[source]} {samples} {47 * samples:,} {samples / size:.2f}")
    assert [" ".join(t.split()) for t in page.locator("#sources tr").all_inner_texts()[1:]] == rows
    assert 47 * drawn.total() == summary_of(run)["tokens"]


def test_the_report_is_written_without_the_text_if_that_is_gone(run, open_page, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    record = copy / "sketches.zarr" / "words" / "log" / "sources.json"
    record.write_text(record.read_text().replace("/tokens/", "/no/"))
    page = open_page(write_report(copy))
    assert "not in this machine's cache" in page.inner_text("#spikes")
    assert page.locator("pre").count() == 0
    assert "likely not the data" in page.inner_text(f"#spike-{JOLT + 1}")
    assert page.locator("#sources tr").count() == 4
