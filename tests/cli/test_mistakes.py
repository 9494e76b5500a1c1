"""A user's mistake gets one message, before any rank starts and before anything is written."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.config.loading import apply_override, load_config
from d3ds.config.run import RunConfig
from d3ds.config.train import TrainConfig
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.rates import learning_rate
from tests.support.runs import cli, write_chats, write_config


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stesp=3", "train.stesp: unknown key; did you mean 'steps'"),
        ("schedule.window=0", "schedule.window: should be greater than 0, not 0"),
        ("train.steps=true", "train.steps: should be a number"),
        ("train=3", "train: should hold keys and values"),
        ("train.lr", "write it as section.key=value"),
        ("train.batch_size=5", "5 does not divide by 2 ranks"),
        ("train.micro_batch_size=3", "4 does not divide by 2 ranks x micro_batch_size 3"),
        ("train.batch_size=36", "34 samples .* too few for one batch of 36"),
        ("data.train=[nowhere.jsonl]", "nowhere.jsonl"),
        ("data.valid=[{folder}/empty.jsonl]", "empty.jsonl"),
        ("model.settings.vocab_size=100", "256.*100"),
        (
            "model.settings.n_layers=1",
            "model.settings.n_layers: unknown key; did you mean 'n_layer'",
        ),
        ("model.settings.n_head=3", "divisible"),
        ("model.settings.n_positions=8", "16 is more than the model's 8 positions"),
        ("model.architecture=lama", "did you mean 'llama'"),
        ("model.name=gpt2", "give either name"),
        ("model.freeze=[nothing]", "'nothing' matches no parameter"),
        ("model.lora.targets=[nothing]", "model.lora: .*nothing"),
        ("deepspeed=zero4", "zero4 is neither a file nor one of zero0"),
        ("schedule.policy=replay", "needs replay_from"),
        ("stages=[{{name: a}}, {{name: a}}]", r"stages\[1\].name: 'a' is taken"),
        ("stages=[{{name: a, train: {{seed: 1}}}}]", r"stages\[0\].train.seed: .* whole run"),
        ("stages=[{{name: a, train: {{lrr: 1}}}}]", r"stages\[0\].train.lrr: unknown key"),
        ("output={folder}/empty.jsonl/run", "is a file, not a folder"),
    ],
)
def test_a_mistake_in_the_config(tmp_path, command, override, message):
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(D3dsError, match=message):
        cli(
            command, write_config(tmp_path), "--ranks", 2, "--set", override.format(folder=tmp_path)
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"train_batch_size": 4,\n}', "ds.json, line 3"),
        ('{"train_batch_size": 8}', "train.batch_size is 4, but .* sets train_batch_size to 8"),
        ('{"gradient_accumulation_steps": 3}', "gradient_accumulation_steps"),
        ('{"zero_optimization": {"offload_param": {"device": "nvme"}}}', "NVMe offload"),
        ('{"zero_optimization": {"stge": 3}}', "ds.json: .*stge"),
        ('{"zero_optimisation": {"stage": 3}}', "did you mean 'zero_optimization'"),
        ('{"zero_optimization": 3}', "zero_optimization should be an object"),
    ],
)
def test_a_mistake_in_the_deepspeed_json(tmp_path, content, message):
    (tmp_path / "ds.json").write_text(content)
    with pytest.raises(D3dsError, match=message):
        cli("check", write_config(tmp_path, deepspeed=str(tmp_path / "ds.json")))


def test_numbers_in_the_deepspeed_json_stand_where_the_config_is_silent(tmp_path):
    own = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    own |= {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}
    (tmp_path / "ds.json").write_text(json.dumps(own), encoding="utf-16")
    config = load_config(
        write_config(tmp_path, deepspeed=str(tmp_path / "ds.json")), ["train={steps: 1}"]
    )
    train = Job(config, ranks=2).config.train
    assert (train.batch_size, train.micro_batch_size, train.lr, train.precision) == (
        12,
        2,
        0.5,
        "bf16",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a config needs the keys"),
        ("model: {architecture: llama}\ntrain: [\n", "line 3"),
        ("output: a\noutput: b\n", "line 2: the key 'output' is given twice"),
        (
            "model: {architecture: llama}\ndata: {train: x}\ntrain: {steps: 1}",
            "output: .* required",
        ),
    ],
)
def test_a_broken_config_file(tmp_path, content, message):
    (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(D3dsError, match=message):
        load_config(tmp_path / "config.yaml")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.text("a.0", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["name", "train", "data", "steps", "path"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)


@given(st.sampled_from([*RunConfig.model_fields, "data.train", "stages.0.train"]), json_values)
def test_any_value_anywhere_is_taken_or_named(key, value):
    values = {"model": {"name": "m"}, "data": {"train": "t"}, "train": {"steps": 1}, "output": "o"}
    values["stages"] = [{"name": "a"}]
    try:
        apply_override(values, f"{key}={json.dumps(value)}")
        RunConfig.parse(values)
    except D3dsError as error:
        assert key.partition(".")[0] in str(error) or "stages" in key


def test_the_command_prints_one_line_and_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "d3ds", "train", tmp_path / "absent.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time")]
    assert (result.returncode, result.stdout) == (1, "")
    assert said == [f"error: cannot read {tmp_path / 'absent.yaml'}: No such file or directory"]
    assert "torch" not in result.stderr


def test_check_shows_the_arithmetic_and_the_trained_tokens(tmp_path):
    data = {"train": [write_chats(tmp_path / "chats.jsonl", 40)], "seq_len": 64}
    config = write_config(
        tmp_path, data=data, train={"steps": 10, "batch_size": 16, "micro_batch_size": 4}
    )
    shown = cli("check", config, "--ranks", 2)
    assert "16 sequences = 2 ranks x 4 per micro-batch x 2 accumulation steps" in shown
    [row] = [line.split() for line in shown.splitlines() if line.startswith("chats")]
    assert (row[1], row[5]) == ("40", "4.00")
    assert int(row[6]) > 0  # truncated
    assert "[[abab" in shown
    # A gradient, and on half a batch: a forward pass, and 7/3 passes for the window of 3.
    assert "expected cost 2.56 times" in shown
    assert not (tmp_path / "run").exists()


def test_check_refuses_packing_where_attention_would_cross(tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", 40)
    data = {"train": [chats], "valid": [], "seq_len": 96, "packing": True}
    assert "No problems" in cli("check", write_config(tmp_path, data=data))
    bloom = {"architecture": "bloom", "settings": {"hidden_size": 16, "n_head": 2}}
    with pytest.raises(D3dsError, match="a bloom model would attend"):
        cli("check", write_config(tmp_path, data=data, model=bloom))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447, 0]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.5, 0]),
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_learning_rates(schedule, rates):
    train = TrainConfig(
        steps=7, lr=1, lr_schedule=schedule, warmup_steps=2, decay_steps=2, min_lr_ratio=0
    )
    assert [learning_rate(train, step, 7) for step in range(1, 8)] == pytest.approx(rates, abs=1e-6)
