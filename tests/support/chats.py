"""Seeded conversations, and the stock chat templates that TRL installs."""

import random
import re
from importlib.util import find_spec
from pathlib import Path

from d3ds.data.tokens.tokenizer import load_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
STOCK = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)

PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PARAMETERS}}
    for name, text in (("tide", "Gives the water level"), ("sunrise", "Gives the hour of dawn"))
]
# Each voice has a letter that no template writes, so a mask can be judged without finding turns.
USER, RESULT, ANSWER, THOUGHT, ARGUMENT, UNTRAINED = "ЮЖЯЩЭЦ"


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def with_template(template):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = template
    tokenizer.special_tokens = {"bos_token": "<B>", "eos_token": "<E>"}
    tokenizer.added_tokens |= dict.fromkeys(["<E>", *tags_in(template)], 256)
    return tokenizer


def tags_in(template):
    return sorted(set(re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]{4,}\]", template)))


def with_tokens(folder, template, eos="<|im_end|>", special=None, plain=()):
    """A tokenizer of transformers with a token for each byte, and for each tag of the template."""
    saved = load_tokenizer("bytes").for_transformers()
    saved.add_tokens(tags_in(template) if special is None else special, special_tokens=True)
    saved.add_tokens(list(plain))
    saved.add_special_tokens({"eos_token": eos, "bos_token": "<B>"})
    saved.chat_template = template
    saved.save_pretrained(folder)
    return load_tokenizer(str(folder))


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def with_bos(folder, wrapping="<s> $A"):
    """The byte tokenizer, saved as one that puts special tokens around each text."""
    from tokenizers.processors import TemplateProcessing

    saved = load_tokenizer("bytes").for_transformers()
    saved.add_special_tokens({"bos_token": "<s>"})
    saved.add_tokens(["<sop>"], special_tokens=True)
    ids = [("<|endoftext|>", 256), ("<s>", 257), ("<sop>", 258)]
    saved.backend_tokenizer.post_processor = TemplateProcessing(single=wrapping, special_tokens=ids)
    saved.save_pretrained(folder)
    return load_tokenizer(str(folder))


def generated(seed):
    """Answers repeat, users quote them, and both may open or close with a tag or white space."""
    rng = random.Random(seed)
    use_tools, reasons = seed % 2 == 1, seed % 4 >= 2
    inline = rng.random() < 0.3
    messages = [{"role": "system", "content": f"Be brief {USER}"}] if rng.random() < 0.4 else []

    def answer(content, **more):
        message = {"role": "assistant", "content": content, **more}
        if reasons and rng.random() < 0.7:
            if inline:
                message["content"] = f"<think>\n{THOUGHT} Yes.\n</think>\n\n{content}"
            else:
                message["reasoning_content"] = f"{THOUGHT} Yes."
        elif inline and content:
            message["content"] = f"<think>\n\n</think>\n\n{content}"
        return message

    for turn in range(rng.randint(1, 3)):
        question = rng.choice(["{} Yes.", 'Say "Yes." {}?', " <b>{}</b>\n", "{}"]).format(USER)
        messages.append({"role": "user", "content": question})
        for step in range(rng.randint(0, 2) if use_tools else 0):
            calls = [
                {
                    "id": f"call{turn}{step}{number}00",
                    "type": "function",
                    "function": {"name": name, "arguments": {"place": f'"{ARGUMENT}"', "day": 3}},
                }
                for number, name in enumerate(["tide", "sunrise"][: rng.choice([1, 1, 2])])
            ]
            messages.append(answer(rng.choice(["", "", f"{ANSWER} Yes."]), tool_calls=calls))
            if rng.random() < 0.15:
                return {"messages": messages, "tools": TOOLS}
            for call in calls:
                content = rng.choice([f"{RESULT} Yes.", f'{{"m": "{RESULT}"}}'])
                reference = {"name": call["function"]["name"], "tool_call_id": call["id"]}
                messages.append({"role": "tool", "content": content, **reference})
        text = rng.choice(["{} Yes.", "{} Yes.", " <i>{}</i>\n"])
        if rng.random() < 0.1:
            messages.append({"role": "assistant", "content": text.format(UNTRAINED), "weight": 0})
        else:
            messages.append(answer(text.format(ANSWER)))
    return {"messages": messages, "tools": TOOLS if use_tools else []}


def reasoned(seed):
    """A conversation of 1 to 3 questions, whose answers reason, and some of which call a tool."""
    rng, messages = random.Random(seed), []

    def words(kind):
        return f"{kind} {seed}.{len(messages)}" + " so" * rng.randint(0, 4)

    for _ in range(1 + seed % 3):
        messages.append(user(words("Ask")))
        if rng.random() < 0.4:
            call = {"type": "function", "function": {"name": "f", "arguments": {"x": words("At")}}}
            messages.append(answer("", reasoning_content=words("Look"), tool_calls=[call]))
            messages.append({"role": "tool", "content": words("Got")})
        messages.append(answer(words("Say"), reasoning_content=words("Hm")))
    return messages


def each_answer_alone(tokenizer, messages):
    """By transformers alone: the prompt and the tokens of each answer, under a ChatML template."""
    theirs = tokenizer.for_transformers()
    for turn, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            prompt = theirs.apply_chat_template(messages[:turn], add_generation_prompt=True)
            prompt = prompt["input_ids"]
            whole = theirs.apply_chat_template(messages[: turn + 1])["input_ids"]
            assert whole[: len(prompt)] == prompt
            yield prompt, whole[len(prompt) : whole.index(tokenizer.eos_id, len(prompt)) + 1]
