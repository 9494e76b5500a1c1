"""Counts the reasoning that conversations train under stock templates, and times preparing them.

    python experiments/reasoning.py ../shared/data/sft

The traces are real tool-calling conversations. They have no reasoning, so each answer gets the
worked solution of one GSM8K problem as its own. The tokenizer is GPT-2's, with the template's tags.
"""

import json
import re
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from d3ds.config.data import DataConfig
from d3ds.data.chat.conversations import conversation_of
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.corpus import open_parts
from d3ds.data.tokens.prepare import prepare
from d3ds.data.tokens.tokenizer import load_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
ENDS = {
    "qwen3": "<|im_end|>",
    "glm4moe": "<|endoftext|>",
    "gptoss": "<|return|>",
    "qwen2_5": "<|im_end|>",  # it keeps its history
}
MARK, ROUNDS = "Thought №", 3


def with_reasoning(folder):
    """Return the traces as records, and how many answers they have."""
    lines = (folder / "gsm8k_train.jsonl").read_text().splitlines()
    records, answers = [], 0
    for trace in json.loads((folder / "sharegpt_glaive_toolcall.json").read_text()):
        chat = conversation_of(trace)
        for message in chat.messages:
            if message["role"] == "assistant":
                solution = json.loads(lines[answers])["answer"]
                message["reasoning_content"] = f"{MARK}{answers}: {solution}"
                answers += 1
        records.append({"messages": chat.messages, "tools": chat.tools})
    return records, answers


def tokenizer_for(name, folder):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    saved = AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=template)
    saved.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", template))), special_tokens=True)
    saved.add_special_tokens({"eos_token": ENDS[name]})
    saved.save_pretrained(folder / name)
    return load_tokenizer(str(folder / name))


def measure(path, tokenizer):
    prefix, seconds = path.with_suffix(""), []
    for _ in range(ROUNDS):
        start = time.process_time()
        prepare(find_shards(str(path)), prefix, tokenizer, ReadOptions())
        seconds.append(time.process_time() - start)
    data = DataConfig.parse({"train": prefix, "seq_len": 2**15, "cache": path.parent / "cache"})
    [part] = open_parts(data.train, data, tokenizer, vocab_size=tokenizer.vocab_size)
    trained = Counter()
    for sample in map(part.__getitem__, range(len(part))):
        text = tokenizer.decode(sample.labels[sample.labels != -100])
        trained.update(re.findall(rf"{MARK}\d+", text))
    whole = (tokenizer.decode(part[n].rows()[-1].input_ids) for n in range(len(part)))
    return {
        "thoughts in the whole conversations": sum(text.count(MARK) for text in whole),
        "thoughts trained": len(trained),
        "trained twice": trained.total() - len(trained),
        "target tokens": part.stats.target_tokens,
        "stored tokens": len(part.extents[0].file.tokens),
        "tokens of all branches": part.stats.tokens,
        "CPU seconds to prepare": round(float(np.median(seconds)), 2),
    }


def main(folder):
    records, answers = with_reasoning(folder)
    print(f"{len(records)} conversations, {answers} answers")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "traces.jsonl")
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        for name in ENDS:
            print(name, json.dumps(measure(path, tokenizer_for(name, path.parent))), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
