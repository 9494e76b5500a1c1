"""Conversations whose template rewrites its history, from records to samples."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.chat.render import ChatFormat
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.samples.masking import MaskedCorpus, Masks
from d3ds.data.samples.origins import Origins
from d3ds.data.samples.scores import text_score
from d3ds.data.tokens.forks import folded, unfolded
from d3ds.data.tokens.prepare import prepare
from d3ds.errors import D3dsError
from d3ds.job.seq_len import document_lengths
from d3ds.loading.datasets import rows_of, size_of
from tests.support.chats import (
    answer,
    each_answer_alone,
    reasoned,
    source,
    user,
    with_template,
    with_tokens,
)

CHATS = [reasoned(seed) for seed in range(12)]
RECORDS = [{"messages": chat, "kind": "ba"[number % 2]} for number, chat in enumerate(CHATS)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_tokens(tmp_path_factory.mktemp("qwen"), source("qwen3"))


def targets_in(samples):
    """Count each trained token, together with all that it sees."""
    found = Counter()
    for sample in samples:
        ids = sample.input_ids.tolist()
        for at in np.flatnonzero(sample.labels != -100):
            seen = at if sample.position_ids is None else sample.position_ids[at]
            found[(*ids[at - seen : at], sample.labels[at])] += 1
    return found


def sizes_of(sample):
    starts = [0] if sample.position_ids is None else np.flatnonzero(sample.position_ids == 0)
    lengths = np.diff(starts, append=len(sample.input_ids))
    return [lengths.sum(), (lengths**2).sum()]


def targets_of(tokenizer, chats, seq_len=10**6):
    pairs = (pair for chat in chats for pair in each_answer_alone(tokenizer, chat))
    return Counter(
        (*prompt, *said[: at + 1])
        for prompt, said in pairs
        for at in range(min(len(said), seq_len - len(prompt)))
    )


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("seq_len", [60, 150, 600])
def test_each_answer_is_trained_once_after_its_own_prompt(write, parts, qwen, seq_len, packing):
    [part] = parts(write("a.jsonl", RECORDS), tokenizer=qwen, seq_len=seq_len, packing=packing)
    samples, wanted = list(part), targets_of(qwen, CHATS, seq_len)
    assert targets_in(samples) == wanted
    longest = [max(len(a + b) + 1 for a, b in each_answer_alone(qwen, chat)) for chat in CHATS]
    assert document_lengths(part.extents).tolist() == longest
    stats = part.stats
    assert (stats.documents, stats.target_tokens) == (len(CHATS), wanted.total())
    assert stats.truncated == sum(length > seq_len for length in longest)
    assert stats.tokens == sum(len(sample.input_ids) for sample in samples)
    assert packing or len(part) == len(CHATS)

    ids = np.arange(len(part))
    assert part.lengths(ids).tolist() == list(map(sizes_of, samples))
    row_ids, places = rows_of(part, ids)
    rows = [part[row] for row in row_ids.tolist()]
    assert part.lengths(row_ids).tolist() == list(map(sizes_of, rows))
    assert part.signatures(row_ids).tolist() == [size_of(row, True)[2:].tolist() for row in rows]
    assert all(len(row.input_ids) <= seq_len and (row.labels != -100).any() for row in rows)
    for place, sample in enumerate(samples):
        own = [rows[n] for n in np.flatnonzero(places == place)]
        assert targets_in(own) == targets_in(sample.rows()) == targets_in([sample])


def test_the_steps_that_answer_one_question_share_a_branch(write, parts, qwen, warned):
    [part] = parts(write("a.jsonl", RECORDS), tokenizer=qwen, seq_len=600)
    questions = [sum(turn["role"] == "user" for turn in chat) for chat in CHATS]
    assert [len(sample.rows()) for sample in part] == questions
    assert part.stats.branched == 8
    assert not warned()


def test_the_history_is_stored_and_scored_once(write, parts, qwen):
    chat = [user("x" * 1000), *CHATS[2][1:]]
    [part] = parts(write("a.jsonl", [{"messages": chat}]), tokenizer=qwen, seq_len=2000)
    assert len(part[0].input_ids) > 3000
    assert text_score("length", part, 0, qwen) == len(part.extents[0].file.tokens) < 1700


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=1), min_size=1))
def test_any_branches_unfold_to_themselves(branches):
    given = [tuple(map(np.array, zip(*branch, strict=True))) for branch in branches]
    found = unfolded(*folded(given))
    assert [list(zip(*branch, strict=True)) for branch in found] == branches


def test_prepared_files_keep_their_branches_when_joined(write, parts, qwen, tmp_path):
    for name, records in (("a", RECORDS[:5]), ("b", RECORDS[5:])):
        shards = find_shards(str(write(f"{name}.jsonl", records)))
        prepare(shards, tmp_path / "own" / name, qwen, ReadOptions(domain_field="kind"))
    prepare(find_shards(str(tmp_path / "own")), tmp_path / "all", qwen, ReadOptions())
    a, b = parts(tmp_path / "all", tokenizer=qwen, seq_len=600)
    assert targets_in(a) == targets_of(qwen, CHATS[1::2])
    assert targets_in(b) == targets_of(qwen, CHATS[::2])

    index = tmp_path / "all.idx"
    index.write_bytes(index.read_bytes()[:-4] + bytes(4))
    with pytest.raises(D3dsError, match="have changed since"):
        parts(tmp_path / "all", tokenizer=qwen, seq_len=600)


def test_a_prefix_of_an_earlier_release_says_how_to_get_its_reasoning(
    write, parts, qwen, tmp_path, warned
):
    shards = find_shards(str(write("a.jsonl", RECORDS[:1])))
    prepare(shards, tmp_path / "old", qwen, ReadOptions())
    note = (
        "the chat template drops reasoning, or text beside a tool call, from earlier turns. "
        "To train on it, end a copy of the conversation at each such turn"
    )
    manifest = json.loads((tmp_path / "old.manifest").read_text())
    del manifest["forks"]
    write("old.manifest", json.dumps(manifest | {"version": 2, "notes": {note: 1}}))
    [part] = parts(tmp_path / "old", tokenizer=qwen, seq_len=600)
    assert targets_in(part) == targets_of(qwen, CHATS[:1])
    assert warned().endswith("earlier turns' reasoning. Prepare them again to train on it")


def test_files_that_differ_only_in_earlier_reasoning_are_no_copies(write, parts, qwen):
    for thought in "AB":
        chat = [user("Q"), answer("R", reasoning_content=thought), user("S"), answer("T")]
        folder = write(f"set/{thought}.jsonl", [{"messages": chat}]).parent
    assert sum(map(len, parts(folder, tokenizer=qwen, seq_len=99))) == 2


@pytest.mark.parametrize("packing", [False, True])
def test_an_exclusion_takes_all_branches_of_its_line(write, parts, qwen, tmp_path, packing):
    path = write("a.jsonl", RECORDS)
    [part] = parts(path, tokenizer=qwen, seq_len=300, packing=packing)
    lines = [span.origin.line for n in range(len(part)) for span in Origins(part).in_sample(n)]
    assert sorted(lines) == list(range(1, 13))
    listed = write("out.jsonl", [{"file": str(path), "line": line} for line in (2, 6)])
    spans = Exclusions([listed], qwen, tmp_path / ".cache").spans([part])
    assert max(stop for _, _, stop in spans[part.fingerprint]) > 300
    corpus = MaskedCorpus([part], Masks(spans, repeats=32), qwen.eos_id)
    kept = [chat for line, chat in enumerate(CHATS, 1) if line not in (2, 6)]
    ids = np.arange(len(part))
    for read in (ids, rows_of(corpus, ids)[0]):
        assert targets_in(corpus[n] for n in read.tolist()) == targets_of(qwen, kept, 300)


def trained(template, messages, **fields):
    writer = ChatFormat(with_template(template if "{" in template else source(template)))
    branches = writer.format_record({"messages": messages, **fields}, Counter())
    return [[text[start:end] for start, end in spans] for text, spans in branches]


TWO = [user("A?"), answer("B"), user("C?"), answer("D")]


def test_a_token_that_stops_no_generation_ends_no_trained_answer():
    final = "<|channel|>final<|message|>{}<|return|>".format
    assert trained("gptoss", TWO) == [[final("B")], [final("D")]]
    assert trained("olmo3_instruct", TWO) == [["B<|im_end|>", "D<E>"]]  # both stop it


def test_without_thinking_each_answer_follows_the_empty_block_of_its_prompt():
    options = {"enable_thinking": False}
    assert trained("qwen3", TWO, chat_template_kwargs=options) == [["B<|im_end|>"], ["D<|im_end|>"]]


def test_an_untrained_answer_or_a_last_question_adds_no_branch():
    chat = [user("A?"), answer("B", reasoning_content="Hm", weight=0), *TWO[2:], user("E?")]
    assert trained("qwen3", chat) == [["<think>\n\n</think>\n\nD<|im_end|>"]]


def test_under_glm_an_answer_ends_whatever_follows_it():
    chat = [*TWO[:2], {"role": "system", "content": "Go on"}, *TWO[2:], answer("E")]
    assert trained("glm4moe", chat) == [[f"\n<think></think>\n{c}<|user|>"] for c in "BDE"]


def test_a_template_that_drops_only_old_reasoning_loses_none():
    template = (
        "{% for m in messages %}<{{ m.role }}>"
        "{{ m.reasoning_content if m.reasoning_content and loop.revindex < 30 }}{{ m.content }}<E>"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    chat = [turn for n in range(20) for turn in (user("Q"), answer("A", reasoning_content=f"{n}:"))]
    found = [said for branch in trained(template, chat) for said in branch]
    assert found == [f"{n}:A<E>" for n in range(20)]


def test_real_tool_calls_under_qwen3(shared_data, write, parts, qwen):
    lines = (shared_data / "sft" / "messages_toolcall.jsonl").read_text().splitlines()[:5]
    records = list(map(json.loads, lines))
    [part] = parts(write("a.jsonl", records), tokenizer=qwen, seq_len=2**15)
    for sample, record in zip(part, records, strict=True):
        said = qwen.decode(sample.labels[sample.labels != -100])
        answers = sum(turn["role"] == "assistant" for turn in record["messages"])
        assert said.count("<think>") == said.count("<|im_end|>") == answers
