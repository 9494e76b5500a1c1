"""The steps of a match, against the rows that the loop was given. No word occurs twice."""

import random
import re
import shutil
from itertools import count

import pytest

from d3ds.errors import D3dsError
from d3ds.find.matches import find_matches
from d3ds.find.query import passage_query
from d3ds.find.sources import open_sources
from tests.support import chats
from tests.support.finding import find, squeezed
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, cli, write_records

WORDS = [f"w{number}x" for number in range(600)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Each word is a token. Its template drops the reasoning of earlier turns."""
    folder = tmp_path_factory.mktemp("tokenizer")
    return chats.with_tokens(folder, chats.source("qwen3"), plain=WORDS)


class Run:
    def __init__(self, folder, tokenizer):
        self.folder, self.path, self.tokenizer = folder, folder / "run", tokenizer
        self.read, self.questions = {}, []
        self._rng, self._numbers = random.Random(0), count()

    def words(self, size, separator=" "):
        return separator.join(WORDS[next(self._numbers)] for _ in range(size))

    def source(self, name, documents):
        """Write some documents, and note a question of 5 words from each."""
        texts = [self.words(self._rng.randint(5, 14)) for _ in range(documents)]
        for words in map(str.split, texts):
            self.questions.append(" ".join(words[self._rng.randint(0, len(words) - 5) :][:5]))
        return write_records(self.folder / f"{name}.jsonl", [{"text": text} for text in texts])

    def train(self, data, train=(), until=10**9, amend=False, **sections):
        def note(step, stage, scheduler):
            window = scheduler._planner.position.window
            rows = window.samples[scheduler.step - window.first_step].tolist()
            texts = (self.tokenizer.decode(stage.corpus[row].input_ids) for row in rows)
            self.read = {n: words for n, words in self.read.items() if n <= step}
            self.read[step + 1] = set(re.findall(r"w\d+x", "".join(texts)))

        config = {
            "model": GPT2,
            "data": {"seq_len": 16, "tokenizer": self.tokenizer.name, **data},
            "train": {
                "batch_size": 2,
                "checkpoint_every": 2,
                "keep_checkpoints": 99,
                **dict(train),
            },
            "schedule": {"policy": "balance", "window": 3},
            "output": str(self.path),
        }
        train_on_paper(config | sections, until=until, amend=amend, on_step=note)

    def steps(self, until=10**9):
        """Return each question's steps, once `d3ds find` has given the same."""
        query = write_records(self.folder / "test.jsonl", [{"question": q} for q in self.questions])
        wanted = [
            [step for step, words in self.read.items() if words & set(own) and step <= until]
            for own in map(str.split, self.questions)
        ]
        found = sorted((e["query_line"], e["steps"]) for e in find(self.path, "--query", query))
        assert found == list(enumerate(wanted, 1))
        return wanted


@pytest.fixture
def run(tmp_path, tokenizer):
    return Run(tmp_path, tokenizer)


def test_pieces_and_shifted_cuts_over_several_epochs(run):
    data = {"train": [run.source("web", 12), run.source("law", 8)]}
    train = {"epochs": 4, "context_ramp": {"start": 4, "steps": 30}}
    run.train(data, train, until=4)
    steps = run.steps()
    assert [] in steps and any(len(own) > 1 for own in steps)  # across a sample's end
    run.train(data, train)
    steps = run.steps()
    [entry] = find(run.path, "--text", run.questions[3].upper())
    assert (entry["line"], entry["source"], entry["steps"]) == (4, "web", steps[3])
    assert len(steps[3]) >= 4


def test_an_exclusion_a_branch_and_a_rewind(run):
    web, law, train = run.source("web", 12), run.source("law", 8), {"steps": 40}
    run.train({"train": [web, law]}, train, until=14)
    listed = cli("find", run.path, "--text", run.questions[2])
    (exclude := run.folder / "exclude.jsonl").write_text(listed)
    amended = {"train": [web, run.source("new", 4)], "exclude": str(exclude)}
    run.train(amended, train, amend=True)
    steps = run.steps()
    assert 0 < max(steps[2]) <= 14 < max(steps[3])

    parent, run.path = run.path, run.folder / "branch"
    cli("branch", parent, "--step", 20, "--output", run.path)
    run.steps(until=20)
    run.train(amended, {"steps": 26})
    run.steps()

    run.path, run.questions = parent, run.questions[:20]
    cli("rewind", parent, "--step", 6)
    run.steps(until=6)
    with pytest.raises(D3dsError, match="set aside"):
        find(parent / "rewound" / "1", "--duplicates")


def test_stages_with_replay_another_length_and_one_that_has_not_begun(run):
    web, law = run.source("web", 12), run.source("law", 8)
    stages = [
        {"name": "first", "data": {"train": web}},
        {"name": "second", "data": {"train": law, "seq_len": 8}, "replay": 0.5},
    ]
    run.train({}, {"steps": 8}, until=6, stages=stages)
    assert not any(run.steps()[12:])
    run.train({}, {"steps": 8}, stages=stages)
    assert any(step > 8 for own in run.steps()[:12] for step in own)


def test_a_run_whose_cache_is_gone(run):
    run.train({"train": run.source("web", 12), "cache": str(run.folder / "cache")}, {"steps": 4})
    shutil.rmtree(run.folder / "cache")
    assert any(run.steps())


def reasoned_chats(run):
    def turn():
        answer = chats.answer(run.words(5), reasoning_content=run.words(5))
        return [chats.user(run.words(5)), answer]

    return [[message for _ in range(1 + n % 3) for message in turn()] for n in range(9)]


@pytest.mark.parametrize("packing", [pytest.param(False, marks=pytest.mark.variant), True])
@pytest.mark.parametrize("seq_len", [75, 200])
def test_conversations_in_branches_that_are_cut_and_packed(run, seq_len, packing):
    conversations = reasoned_chats(run)
    turns = [message for messages in conversations for message in messages]
    run.questions = [m[key] for m in turns for key in ("content", "reasoning_content") if key in m]
    path = write_records(run.folder / "chats.jsonl", [{"messages": m} for m in conversations])
    run.train({"train": path, "seq_len": seq_len, "packing": packing}, {"epochs": 2})
    assert ([] in run.steps()) == (seq_len == 75)


def test_a_passage_is_in_a_conversation_if_it_is_in_one_of_its_branches(run):
    conversations = reasoned_chats(run)[:3]
    conversations.append([own | {"content": own["content"].upper()} for own in conversations[2]])
    path = write_records(run.folder / "chats.jsonl", [{"messages": m} for m in conversations])
    run.train({"train": path, "seq_len": 200}, {"steps": 1})
    [copy] = find(run.path, "--duplicates")
    assert (copy["line"], copy["same_as"]["line"]) == (4, 3)

    def bare(text):
        return re.sub(r"<\|\w+\|>", " ", text)

    theirs = run.tokenizer.for_transformers()
    branches = [
        [bare(theirs.apply_chat_template(m[: n + 2], tokenize=False)) for n in range(0, len(m), 2)]
        for m in conversations
    ]
    sources = open_sources(run.path, ())
    stored = bare(run.tokenizer.decode(sources.files[0].extent.file.tokens[:]))
    passages = {
        " ".join(words[start : start + 5])
        for words in map(str.split, [stored, *branches[2]])
        for start in range(0, len(words), 4)
    }
    kinds = set()
    for passage in passages:
        held = [any(squeezed(passage) in squeezed(text) for text in own) for own in branches]
        found = find_matches(sources, passage_query(passage, sources.vocabulary))
        assert [match.number for match in found] == [n for n in range(4) if held[n]], passage
        kinds.add((any(held), squeezed(passage) in squeezed(stored)))
    assert kinds == {(True, True), (True, False), (False, True)}
