"""`d3ds blame` on small runs of the trainer, against autograd at the run's own weights."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import d3ds
from d3ds.data.tokens.tokenizer import load_tokenizer
from tests.support.engines import logged_messages
from tests.support.runs import LLAMA, cli, train_on_rank, write_config, write_records
from tests.watch.reference import gradient_of, projected
from tests.watch.test_keeping import RECORD, Loop

PLANTED = [19, 22, 30]
"""Lines. None is in the first steps, where fresh weights have gradients unlike any later ones."""
WATCH = {"policy": "shuffle", "watch": True, "watch_dim": 1024}


def blamed(run, query, *options):
    lines = cli("blame", run, "--query", query, *options).splitlines()
    return [json.loads(line) for line in lines]


def trained(ranks, folder, records, model=LLAMA, seq_len=16, **schedule):
    data = {
        "train": write_records(folder / "train.jsonl", records),
        "valid": [],
        "seq_len": seq_len,
    }
    train = {"steps": 10, "lr": 0.002, "checkpoint_every": 10}
    config = write_config(
        folder, model=model, data=data, train=train, schedule=WATCH | schedule, deepspeed="zero0"
    )
    assert "finished" in ranks[2].first(train_on_rank, config)
    return config


@pytest.fixture(scope="module")
def texts(ranks, tmp_path_factory):
    """Each of 40 documents fills one sample. Three are of digits."""
    folder, draw = tmp_path_factory.mktemp("blame"), random.Random(0)
    alphabets = ["0123" if line in PLANTED else "abcdefgh" for line in range(1, 41)]
    records = [{"text": "".join(draw.choices(alphabet, k=15))} for alphabet in alphabets]
    return folder, records, trained(ranks, folder, records)


def test_scores_are_cosines_with_the_querys_gradient(texts, tmp_path):
    folder, records, config = texts
    query = write_records(tmp_path / "query.jsonl", [{"text": "0123321"}])  # under one sample
    found = blamed(folder / "run", query, "--top", 3)
    assert sorted(entry["line"] for entry in found) == PLANTED
    assert found[0]["file"] == str(folder / "train.jsonl") and found[0]["source"] == "train"
    assert found[0]["text"].startswith(records[found[0]["line"] - 1]["text"])

    model = AutoModelForCausalLM.from_pretrained(folder / "run" / "model")
    ids = torch.tensor([load_tokenizer("bytes").encode(["0123321"])[0].tolist()])
    # The sum over the targets, as in blame: another scale could round a tiny gradient past 0.
    gradient = gradient_of(model, model(ids, labels=ids).loss * (ids.numel() - 1))
    direction = projected(model, {name: value.sign() for name, value in gradient.items()})
    run = d3ds.open_run(folder / "run")
    sketches = np.concatenate([run.watched().sketches(step) for step in range(10)])
    cosines = sketches @ direction / np.linalg.norm(sketches, axis=1) / np.linalg.norm(direction)
    wanted = cosines[np.argsort(run.ledger.ravel())]
    lowered, raised = (blamed(folder / "run", query, "--top", 99, *o) for o in ([], ["--raised"]))
    ranked = lowered + raised[::-1]
    scores, lines = ([entry[key] for entry in ranked] for key in ("score", "line"))
    assert scores == sorted(scores, reverse=True) and sorted(lines) == list(range(1, 41))
    np.testing.assert_allclose(
        scores, wanted[np.array(lines) - 1], atol=2e-5
    )  # scores have 5 decimals

    exclude = write_records(tmp_path / "exclude.jsonl", found)
    cli("check", config, f"--set=data.exclude={exclude}", f"--set=output={tmp_path / 'next'}")


@pytest.mark.parametrize("more", [{"freeze": ["*.q_proj.*"]}, {"lora": {}}], ids=str)
def test_a_fine_tune_on_conversations(ranks, texts, tmp_path, more):
    answers = ["01233210" if line in PLANTED else "abcdefgh" for line in range(1, 41)]
    chats = [{"question": "ab", "answer": answer} for answer in answers]
    trained(ranks, tmp_path, chats, {"name": str(texts[0] / "run" / "model"), **more}, seq_len=64)
    query = write_records(tmp_path / "query.jsonl", [{"question": "cd", "answer": "012332"}])
    with logged_messages() as messages:
        found = blamed(tmp_path / "run", query, "--top", 3)
    # Fresh adapters are known only at their last weights, which misses the earliest of the three.
    lines, sure = [entry["line"] for entry in found], 2 if "lora" in more else 3
    assert len(set(lines) & set(PLANTED)) >= sure
    assert not any("first weights" in message for message in messages)


def test_it_says_when_the_budget_has_dropped_samples(ranks, texts, tmp_path):
    halves = [{"text": record["text"][:7]} for record in texts[1] * 2]  # two in each sample
    trained(ranks, tmp_path, halves, watch_gb=3.5 * 4 * RECORD / 1e9)
    with logged_messages() as messages:
        found = blamed(tmp_path / "run", tmp_path / "train.jsonl", "--top", 99)
        found += blamed(tmp_path / "run", tmp_path / "train.jsonl", "--top", 99, "--raised")
    assert any(message.startswith("12 of the 40 trained samples") for message in messages)
    assert len(found) == 24 and {step for entry in found for step in entry["steps"]} == {8, 9, 10}


def test_mistakes_get_a_message(texts, tmp_path):
    run, query = texts[0] / "run", tmp_path / "query.jsonl"
    for content, words in [("", "empty"), ('{"text": "a"}\n{oops\n', "line 2")]:
        query.write_text(content)
        with pytest.raises(d3ds.D3dsError, match=words):
            blamed(run, query)
    for name, words in [("unwatched", "was not watched"), ("own", "no run of `d3ds train`")]:
        Loop(tmp_path / name, steps=1, watch=name == "own").train()
        with pytest.raises(d3ds.D3dsError, match=words):
            blamed(tmp_path / name, query)
