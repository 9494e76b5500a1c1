"""The harness's tasks, answered by a model that knows the answers, and by one that is wrong."""

import json
import os
import time

import numpy as np
import psutil
import pytest
from lm_eval.api.model import LM

from d3ds.errors import D3dsError
from d3ds.evaluation.evaluate import _content
from d3ds.evaluation.harness import score_task
from d3ds.evaluation.items import read_items
from d3ds.evaluation.request import Scoring
from d3ds.evaluation.sandbox import runs_to_the_end
from tests.support.runs import cli, write_records


class Scripted(LM):
    """Writes `answer(item)`, and finds a continuation likely if it is the item's `answer`."""

    def __init__(self, answer):
        super().__init__()
        self.answer, self.prompts = answer, []

    def generate_until(self, requests):
        self.prompts += [request.args[0] for request in requests]
        return [self.answer(request.doc) for request in requests]

    def loglikelihood(self, requests):
        self.prompts += [request.args[0] for request in requests]
        return [(-1.0 if r.idx == self.answer(r.doc) else -1e4, False) for r in requests]

    loglikelihood_rolling = None


def minerva(item):
    ending = f"Final Answer: The final answer is ${item['answer']}$. I hope it is correct."
    return f"{item['solution']}\n{ending}"


TASKS = {
    "hellaswag": ("hellaswag_val.jsonl", lambda item: item["label"], None),
    "piqa": ("piqa_valid.jsonl", lambda item: item["label"], None),
    "openbookqa": ("openbookqa_val.jsonl", lambda i: "ABCD".index(i["answerKey"]), None),
    "copa": ("copa_val.jsonl", lambda item: item["label"], None),
    "gsm8k": ("gsm8k_test.jsonl", lambda item: item["answer"], "#### -7"),
    "math": ("math_test.jsonl", minerva, "Final Answer: The final answer is $-7777$."),
    "humaneval": ("HumanEval.jsonl", lambda item: item["canonical_solution"], "    exit(0)\n"),
}


@pytest.mark.parametrize("task", TASKS)
def test_reference_answers_score_1_and_wrong_ones_0(shared_data, task):
    name, right, wrong = TASKS[task]
    file, scoring = shared_data / "eval" / name, Scoring(limit=12, run_generated_code=True)
    scores = score_task(Scripted(right), task, file, scoring)
    assert (scores["acc"], scores["acc_stderr"], scores["items"]) == (1, 0, 12)
    mistaken = Scripted(lambda item: wrong or int(right(item) == 0))
    assert score_task(mistaken, task, file, scoring)["acc"] == 0


def sums(path, count=8):
    items = [{"question": f"{n}+{n}?", "answer": f"#### {2 * n}"} for n in range(count)]
    return write_records(path, items)


def test_an_answer_that_leaves_no_room_for_the_prompt_is_refused(tmp_path):
    sums(file := tmp_path / "sums.jsonl")
    model = Scripted(lambda item: item["answer"])
    model.max_length = 256
    with pytest.raises(D3dsError, match=r"256 positions\. Give fewer, as in --max-new-tokens 128"):
        score_task(model, "gsm8k", file, Scoring())
    assert score_task(model, "gsm8k", file, Scoring(max_new_tokens=128))["acc"] == 1


@pytest.mark.parametrize("name", ["valid.txt", "valid.npy"])
def test_kept_scores_are_not_reused_after_an_edit_in_a_large_file(tmp_path, name):
    path, tokens, found = tmp_path / name, np.full(2**22, ord("a"), np.uint16), []
    for letter in "aab":
        tokens[5000] = ord(letter)
        if path.suffix == ".npy":
            np.save(path, tokens)
        else:
            tokens.astype(np.uint8).tofile(path)
        found.append(_content("perplexity", [str(path)]))
    assert found[0] == found[1] != found[2]


def test_a_local_item_is_never_its_own_worked_example(tmp_path):
    sums(tmp_path / "sums.jsonl")
    model = Scripted(lambda item: "#### 0" if item["question"] < "4" else item["answer"])
    scores = score_task(model, "gsm8k", tmp_path / "sums.jsonl", Scoring())
    assert (scores["acc"], scores["exact_match_flexible"], scores["shots"]) == (5 / 8, 5 / 8, 5)
    assert scores["acc_stderr"] == pytest.approx((5 / 8 * 3 / 8 / 7) ** 0.5)
    for number, prompt in enumerate(model.prompts):
        assert (prompt.count("Question:"), prompt.count(f" {number}+{number}?")) == (6, 1)


def test_hub_data_is_loaded_by_the_harnesss_own_name(tmp_path, monkeypatch):
    """`datasets` takes a folder of a repository's name for that repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "baber" / "piqa").mkdir(parents=True)
    with pytest.raises(D3dsError, match=r"cannot load baber/piqa from the hub .* piqa=FILE"):
        score_task(Scripted(None), "piqa", None, Scoring())
    for split, count in [("train", 2), ("validation", 3)]:
        items = [{"goal": split, "sol1": "a", "sol2": "b", "label": 1}] * count
        write_records(tmp_path / "baber" / "piqa" / f"{split}.jsonl", items)
    model = Scripted(lambda item: 1)
    assert score_task(model, "piqa", None, Scoring())["items"] == 3
    assert set(model.prompts) == {"Question: validation\nAnswer:"}


def test_both_layouts_of_piqa_give_the_same_items(shared_data):
    files = (shared_data / "eval" / name for name in ("piqa_valid.jsonl", "piqa_valid_hf.jsonl"))
    apart, inline = (read_items("piqa", file) for file in files)
    assert apart == inline


def test_a_spreadsheets_copa_is_read_as_the_json_is(tmp_path):
    (tmp_path / "a.csv").write_text("Premise;choice1;choice2;question;label\nA.;B.;C.; Effect ;1\n")
    item = {"premise": "A.", "choice1": "B.", "choice2": "C.", "question": "effect", "label": 1}
    assert read_items("copa", tmp_path / "a.csv") == [item]


def test_a_missing_column_is_named_without_advice_for_training(tmp_path):
    (tmp_path / "a.csv").write_text("problem,answer\n1+1?,#### 2\n")
    with pytest.raises(D3dsError, match=r"no column is called 'question' \(found .*\)$"):
        read_items("gsm8k", tmp_path / "a.csv")


def test_hellaswags_context_is_cut_as_on_the_hub(tmp_path):
    item = {"activity_label": "Hall", "endings": ["sits.", "flies."], "label": "0"}
    contexts = [{"ctx": "A man enters. then he"}, {"ctx_a": "A man enters.", "ctx_b": "then he"}]
    write_records(tmp_path / "items.jsonl", [item | context for context in contexts])
    model = Scripted(lambda item: 0)
    score_task(model, "hellaswag", tmp_path / "items.jsonl", Scoring())
    assert set(model.prompts) == {"Hall: A man enters. Then he"}


@pytest.mark.parametrize(
    ("task", "line", "cause"),
    [
        ("gsm8k", '{"question": "1+1?"}', "line 9: answer: this key is required"),
        ("gsm8k", '{"question": "1+1?", "answer": "2"}', "line 9: answer: .*####"),
        ("gsm8k", '{"question": ', "line 9: "),
        ("copa", "", "line 1: premise: this key is required"),
        ("gsm9k", "", "did you mean 'gsm8k'"),
        ("humaneval", "", "add --run-generated-code"),
    ],
)
def test_mistakes_are_named_before_the_model_is_looked_for(tmp_path, task, line, cause):
    with open(sums(tmp_path / "items.jsonl"), "a") as file:  # noqa: PTH123
        file.write(line)
    with pytest.raises(D3dsError, match=cause):
        cli("eval", "/no/model", "--task", f"{task}={tmp_path}/items.jsonl")


def test_a_missing_harness_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(os.sys.modules, "lm_eval", None)
    with pytest.raises(D3dsError, match="--task piqa needs lm_eval, from d3ds's extra 'eval'"):
        cli("eval", "/no/model", "--task", "piqa")


@pytest.mark.parametrize(
    "program",
    [
        "assert 1 == 2",
        "import os; os._exit(0)",
        "raise SystemExit(0)",
        "while True: pass",
        "import time; time.sleep(60)",
        "bytearray(2 << 30)",
        "open('big', 'wb').write(bytes(2 << 20))",
        "def broken(:",
    ],
)
def test_a_program_that_fails_or_outgrows_its_limits_does_not_pass(program):
    assert not runs_to_the_end(program, seconds=1)


def test_a_program_gets_no_secrets_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_TOKEN", "secret")
    program = f"""if True:
        import json, os, time
        assert "SOME_TOKEN" not in os.environ
        open("litter", "w").write("é")
        bytearray(100 << 20)
        try:
            child = os.fork() or time.sleep(60)
        except BlockingIOError:  # the limit on processes binds all but root
            child = os.getpid()
        open({str(tmp_path / "told")!r}, "w").write(json.dumps([os.getcwd(), child]))
    """
    assert runs_to_the_end(program, seconds=30)
    folder, child = json.loads((tmp_path / "told").read_text())
    assert [path.name for path in tmp_path.iterdir()] == ["told"]
    assert not os.access(folder, os.F_OK)
    for _ in range(200):
        if not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the program's child is still there")
