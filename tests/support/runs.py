"""Small runs of the built-in trainer, and reading what they leave behind."""

import contextlib
import hashlib
import json
import random

import numpy as np
import yaml
from click.testing import CliRunner
from safetensors.numpy import load_file

from d3ds import open_run
from d3ds.cli import d3ds
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.rows import row_ids
from d3ds.store.contents import ledger
from tests.support.engines import logged_messages

LLAMA = {
    "architecture": "llama",
    "settings": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    },
}
GPT2 = {"architecture": "gpt2", "settings": {"n_embd": 16, "n_layer": 1, "n_head": 2}}
"""With its default dropout, and tied embeddings."""


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_text(path, alphabet, samples):
    """Exactly this many samples of 16 byte tokens."""
    generator = random.Random(str(path.name))
    lines = ("".join(generator.choices(alphabet, k=15)) for _ in range(samples))
    return write_records(path, [{"text": line} for line in lines])


def write_chats(path, count, seed=0):
    """Questions and answers of very uneven lengths."""
    generator = random.Random(seed)
    pairs = [(generator.randint(1, 9), generator.randint(1, 30)) for _ in range(count)]
    return write_records(path, [{"question": "q" * q, "answer": "ab" * a} for q, a in pairs])


def write_config(folder, **sections):
    """A run of 12 steps over 34 samples: nearly 1.5 epochs, with short windows in both."""
    data = {"seq_len": 16}
    for split, samples in [("train", 17), ("valid", 5)]:
        data[split] = [
            write_text(folder / "data" / f"{name}.{split}.jsonl", alphabet, samples)
            for name, alphabet in [("letters", "abcdefgh "), ("digits", "0123+=")]
        ]
    config = {
        "model": GPT2,
        "data": data,
        "train": {"steps": 12, "batch_size": 4, "lr": 0.01, "checkpoint_every": 2},
        "schedule": {"policy": "d3", "window": 3, "sketch_dim": 200},
        "deepspeed": "zero3",
        "output": str(folder / "run"),
    }
    config["train"]["keep_checkpoints"] = 2
    for name, value in sections.items():
        config[name] = config[name] | value if name in ("data", "train", "schedule") else value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def train_on_rank(config, *overrides, stop_at=None, crash_at=None, amend=False):
    """What `d3ds.train` does on a rank. Returns its log, which ends with the error if one came.

    The run is asked to stop, or dies, at that call of the model, counting probes and validation.
    The count begins with the first call that takes a gradient or follows a step.
    """
    import torch

    from d3ds.train.loop import train
    from d3ds.train.stopping import Stopped, StopRequest

    stop, calls = StopRequest(), []

    def count(module, inputs):
        is_engine = type(module).__name__ == "DeepSpeedEngine"
        if is_engine and (calls or module.global_steps or torch.is_grad_enabled()):
            calls.append(None)
            stop.requested |= len(calls) == stop_at
            if len(calls) == crash_at:
                raise InterruptedError

    hook = torch.nn.modules.module.register_module_forward_pre_hook(count)
    with logged_messages() as messages, hook:
        try:
            train(load_config(config, overrides), stop, amend=amend)
        except (D3dsError, Stopped, InterruptedError) as error:
            messages.append(f"{type(error).__name__}: {error}")
    return "\n".join(messages)


def train_in(folder, *overrides, config="config.yaml", **keywords):
    """For a config whose paths are relative to `folder`."""
    with contextlib.chdir(folder):
        return train_on_rank(folder / config, *overrides, **keywords)


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def samples_of(run):
    return [entry["samples"] for entry in ledger(run)]


def rows_of(run):
    """Like `samples_of`, with each sample's shift in its id."""
    pairs = ((entry["samples"], entry.get("shifts", 0)) for entry in ledger(run))
    return [row_ids(np.array(ids), shifts=np.array(shifts)).tolist() for ids, shifts in pairs]


def weights_of(run):
    return load_file(run / "model" / "model.safetensors")


def assert_identical(run, other):
    assert list(ledger(run)) == list(ledger(other))
    assert metrics_of(run) == metrics_of(other)
    np.testing.assert_equal(open_run(run).sample_losses, open_run(other).sample_losses)
    np.testing.assert_equal(weights_of(run), weights_of(other))


def assert_equal_to_rounding(run, other):
    assert samples_of(run) == samples_of(other)
    losses, other_losses = ([line["loss"] for line in metrics_of(r)] for r in (run, other))
    np.testing.assert_allclose(losses, other_losses, rtol=1e-5)
    np.testing.assert_allclose(*(open_run(r).sample_losses for r in (run, other)), rtol=1e-3)
    for name, weights in weights_of(run).items():
        np.testing.assert_allclose(weights, weights_of(other)[name], atol=2e-4, err_msg=name)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def cli(*arguments):
    """Run a command in this process. Returns its standard output; a user's mistake is raised."""
    result = CliRunner().invoke(d3ds, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
