"""Runs `d3ds find`, and works out in plain Python what it should find in untokenised text."""

import json
import re
import unicodedata
from collections import Counter

import yaml

from tests.support.runs import GPT2, cli, write_records


def config_for(folder, train, **data):
    """`train` is `data.train`, or a list of texts to put in `web.jsonl`."""
    if isinstance(train, list) and all(isinstance(t, str) and str(folder) not in t for t in train):
        train = write_records(folder / "web.jsonl", [{"text": text} for text in train])
    values = {"model": GPT2, "train": {"steps": 2, "batch_size": 2}, "output": str(folder / "run")}
    values["data"] = {"train": train, "seq_len": 8, "cache": str(folder / "cache")} | data
    (path := folder / "find.yaml").write_text(yaml.safe_dump(values))
    return path


def find(*arguments):
    return [json.loads(line) for line in cli("find", *arguments).splitlines()]


def pairs(entries):
    return [(entry["line"], entry["query_line"]) for entry in entries]


def folded(text):
    text = unicodedata.normalize("NFKD", text.casefold()).replace("\u2019", "'")
    return re.sub("[\u0300-\u036f]", "", text)


def squeezed(text):
    return "".join(folded(text).split())


def words_of(text):
    return re.findall(r"[^\W_]+", folded(text))


def words_and_signs(text):
    return tuple(re.findall(r"[^\W_]+|\S", folded(text)))


def runs_of(words, size):
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]


def overlaps(documents, records):
    """Map each overlapping pair of lines to its share, by the rules in docs/find.md.

    A record is a question and an answer. No two are the same.
    """
    records = [list(map(words_of, record)) for record in records]
    many = min(max(len(records) // 2 + 1, 3), 10)
    sharing = Counter(run for r in records for run in {*runs_of(r[0], 9), *runs_of(r[1], 9)})
    questions = Counter(tuple(question) for question, _ in records)

    def own_runs(words):
        stock = {
            place
            for start, run in enumerate(runs_of(words, 9))
            for place in range(start, start + 9)
            if sharing[run] >= many
        }
        runs = enumerate(runs_of(words, 13))
        return {run for at, run in runs if len(set(range(at, at + 13)) - stock) >= 5}

    texts, found = [f" {' '.join(words_of(text))} " for text in documents], {}
    for query_line, (question, answer) in enumerate(records, 1):
        wanted = own_runs(question)
        if not wanted and len(question) >= 5 and questions[tuple(question)] < many:
            wanted = {tuple(question)}
        wanted |= own_runs(answer)
        if not wanted and len(both := question + answer) >= 5:
            wanted = own_runs(both) or {tuple(both)}
        wanted = [f" {' '.join(run)} " for run in wanted]
        for line, text in enumerate(texts, 1):
            if held := sum(run in text for run in wanted):
                found[line, query_line] = held / len(wanted)
    return found
