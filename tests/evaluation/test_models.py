"""`d3ds eval` on each kind of model, against the trainer's validation and plain transformers."""

import json
import shutil

import numpy as np
import pytest
import torch

from d3ds.errors import D3dsError
from tests.support.runs import (
    LLAMA,
    cli,
    metrics_of,
    summary_of,
    train_on_rank,
    write_config,
    write_records,
)


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """On ZeRO-3 and two ranks, with checkpoints of steps 10 and 12."""
    folder = tmp_path_factory.mktemp("eval")
    config = write_config(folder, train={"eval_every": 2}, schedule={"policy": "shuffle"})
    ranks[2].run(train_on_rank, config)
    return folder / "run"


def perplexity(model, run, *options):
    task = f"perplexity={run.parent}/data/*.valid.jsonl"
    return json.loads(cli("eval", model, "--task", task, *options))["perplexity"]


def test_perplexity_by_domain_is_the_trainers_validation(run):
    found, wanted = perplexity(run, run, "--eval-batch-size", 3), summary_of(run)
    assert found["loss"] == pytest.approx(wanted["valid_loss"], rel=1e-6)
    for name, own in wanted["valid"].items():
        assert found["domains"][name]["perplexity"] == pytest.approx(own["perplexity"], rel=1e-5)


def test_its_standard_error_is_over_samples(run):
    from transformers import AutoModelForCausalLM

    model, losses = AutoModelForCausalLM.from_pretrained(run / "model"), []
    for line in (run.parent / "data" / "digits.valid.jsonl").read_text().splitlines():
        ids = torch.tensor([[*json.loads(line)["text"].encode(), 256]])
        losses.append(model(ids, labels=ids).loss.item())
    found = perplexity(run / "model", run)["domains"]["digits"]
    assert found["loss_stderr"] == pytest.approx(np.std(losses, ddof=1) / 5**0.5, rel=1e-3)
    assert (found["items"], found["tokens"]) == (5, 75)


def test_a_zero_checkpoint_in_its_run_and_anywhere_else(run, tmp_path):
    checkpoint, wanted = run / "checkpoints" / "step-00000010", metrics_of(run)[9]["valid_loss"]
    assert perplexity(checkpoint, run)["loss"] == pytest.approx(wanted, rel=1e-6)
    foreign = shutil.copytree(checkpoint, tmp_path / "global_step10")
    (foreign / "manifest.json").unlink()
    (tmp_path / "latest").write_text(foreign.name)
    found = perplexity(tmp_path, run, "--base", run / "model", "--seq-len", 16)
    assert found["loss"] == pytest.approx(wanted, rel=1e-6)
    with pytest.raises(D3dsError, match="name its architecture with --base"):
        perplexity(tmp_path, run)


def test_an_unfinished_lora_run_means_its_latest_checkpoint(ranks, tmp_path):
    sections = {"train": {"eval_every": 2}, "schedule": {"policy": "shuffle"}, "deepspeed": "zero2"}
    config, run = write_config(tmp_path, model=LLAMA | {"lora": {}}, **sections), tmp_path / "run"
    ranks[1].run(train_on_rank, config, crash_at=15)
    last = [line for line in metrics_of(run) if "valid_loss" in line][-1]
    assert perplexity(run, run)["loss"] == pytest.approx(last["valid_loss"], rel=1e-6)
    assert json.loads((run / "eval.json").read_text())["evaluations"][0]["step"] == last["step"]


def test_a_choice_is_the_likelier_continuation_and_the_report_shows_it(run, tmp_path, open_page):
    """The model has learnt that letters follow letters, and digits digits."""
    choices = {"text": ["0123+=01", "abcdefgh"], "label": ["A", "B"]}
    stems = [("3210=+", "A"), ("cabbage", "B"), ("faded", "B"), ("beach", "A")]
    items = [{"question_stem": stem, "choices": choices, "answerKey": key} for stem, key in stems]
    sums = [{"question": "1+1", "answer": "#### 2"}] * 2
    tasks = [
        f"--task=openbookqa={write_records(tmp_path / 'choices.jsonl', items)}",
        f"--task=gsm8k={write_records(tmp_path / 'sums.jsonl', sums)}",
    ]
    scores = json.loads(cli("eval", run, *tasks, "--shots=0", "--max-new-tokens=4"))

    from transformers import AutoModelForCausalLM

    model, right = AutoModelForCausalLM.from_pretrained(run / "model"), []
    for stem, key in stems:
        ids = torch.tensor([list(f"{stem} {text}".encode()) for text in choices["text"]])
        each = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
        right.append("AB"[each[:, len(stem) - 1 :].sum(dim=(1, 2)).argmax()] == key)
    assert 0 < scores["openbookqa"]["acc"] == np.mean(right) < 1
    assert (scores["gsm8k"]["acc"], scores["gsm8k"]["items"]) == (0, 2)
    shown = open_page(run / "report.html", "scores").inner_text("#scores")
    assert f"{np.mean(right):.4g} ± {scores['openbookqa']['acc_stderr']:.2g}" in shown


@pytest.mark.slow
def test_smollm2_on_copa(shared_data):
    """docs/evaluation.md has the longer check against its published scores."""
    task = f"--task=copa={shared_data}/eval/copa_val.jsonl"
    try:
        scores = json.loads(cli("eval", "HuggingFaceTB/SmolLM2-135M", task))["copa"]
    except D3dsError as error:
        pytest.skip(f"the model hub is out of reach: {error}")
    assert scores["acc"] - 3 * scores["acc_stderr"] > 0.5


def test_mistakes_are_named(run, tmp_path):
    for model, options, cause in [
        (tmp_path / "nowhere", [], "there is no such folder"),
        (tmp_path, [], "holds no DeepSpeed checkpoint"),
        (run, ["--seq-len", 5000], "more than the model's 1024 positions"),
        (run, ["--task", "perplexity"], "name the data, as in perplexity=FILE"),
    ]:
        with pytest.raises(D3dsError, match=cause):
            perplexity(model, run, *options)
