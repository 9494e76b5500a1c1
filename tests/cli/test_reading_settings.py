"""Configs, `--set` and weights files mean what people mean by them, or get a message."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from d3ds.config.loading import dump_config, load_config, load_to_train
from d3ds.config.order import METHODS, MixConfig, OrderConfig
from d3ds.config.yaml_file import dump_yaml, parse_yaml
from d3ds.errors import D3dsError
from d3ds.job.deepspeed_json import read_settings
from d3ds.job.unused import unused_keys
from d3ds.order.static import arrange
from d3ds.order.weights import weights_by_step, write_weights
from tests.support.engines import logged_messages
from tests.support.orders import batches, mixture
from tests.support.runs import cli, snapshot, write_config

BASE = "model: {architecture: gpt2}\ndata: {train: x}\ntrain: {steps: 1}\noutput: run\n"
SURPRISES = ["no", "ON", "true", "007", "089", "1.10", "1e3", "2024", "2024-01-01", "1:30", "="]


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("base.yaml").write_text(BASE)
    return Path("base.yaml")


def begin_run(config):
    """What a run leaves at the top of its folder, as far as loading a config looks."""
    config.output.mkdir(parents=True)
    (config.output / "run.json").write_text("{}")
    (config.output / "config.yaml").write_text(dump_config(config))


@pytest.mark.parametrize(
    ("text", "number"), [("0100", 100), ("089", 89), ("1_000", 1000), ("1e3", 1000), ("0x10", 16)]
)
def test_numbers(base, text, number):
    base.write_text(BASE.replace("steps: 1", f"steps: {text}"))
    config = load_config(base, [f"model.settings.n_embd={text}"])
    assert config.train.steps == config.model.settings["n_embd"] == number


@pytest.mark.parametrize("text", ["1:30", "1:30.5", "2024-01-01", "yes", "0o17"])
def test_what_is_no_number(base, text):
    with pytest.raises(D3dsError, match=r"train\.steps: should be"):
        load_config(base, [f"train.steps={text}"])


@pytest.mark.parametrize("text", SURPRISES)
def test_names_and_paths_stay_as_typed(base, text):
    source = f"{{path: {text}, name: {text}, text_field: {text}}}"
    base.write_text(
        BASE.replace("train: x", f"train: [{source}], valid: {text}")
        + f"mix: {{weights: {{{text}: 2}}, at: {{010: {{{text}: 1}}}}}}"
    )
    config = load_config(base, [f"output={text}", f"data.train.0.domain_field={text}"])
    [source] = config.data.train
    assert {source.path, source.name, source.text_field, source.domain_field} == {text}
    assert (config.data.valid[0].path, str(config.output)) == (text, text)
    assert (config.mix.weights, config.mix.at) == ({text: 2}, {10: {text: 1}})
    base.write_text(dump_config(config))
    assert load_config(base) == config


def test_switches_aliases_and_merges_still_work(base):
    base.write_text(
        "model: {architecture: gpt2, settings: {use_cache: no, id2label: {0: a}}}\n"
        "data: {train: x, packing: on}\ntrain: &t {steps: &n 7, lr: 3e-4}\noutput: *n\n"
        "stages: [{name: 1, train: {<<: *t, lr: .1}}]"
    )
    config = load_config(base)
    assert config.model.settings == {"use_cache": False, "id2label": {0: "a"}}
    assert (config.data.packing, config.output, config.train.lr) == (True, Path("7"), 3e-4)
    [stage] = config.stages
    assert (stage.name, stage.train.steps, stage.train.lr) == ("1", 7, 0.1)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("019_.:eEx+-no~=<", max_size=5) | st.floats(allow_nan=False) | st.integers())
def test_what_is_written_is_read_back_here_and_as_yaml_1_1(value):
    text = dump_yaml({"key": value})
    assert parse_yaml(text, "text") == yaml.safe_load(text) == {"key": value}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"[]{},:?-_ \n1a", "&a ", "*a ", "<<: ", "!!int ", "!!bool "])))
def test_any_text_is_read_or_named(pieces):
    try:
        parse_yaml("".join(pieces), "origin")
    except D3dsError as error:
        assert str(error).startswith("origin")


def _doubling(entry):
    levels = (f"a{n}: &a{n} {entry.replace('X', f'*a{n - 1}')}" for n in range(1, 28))
    return f"{{a0: &a0 {{k: 1}}, {', '.join(levels)}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (_doubling("[X, X]"), "limit of 100,000 keys and values"),
        (_doubling("{<<: [X, X]}"), "limit of 100,000 keys and values"),
        (f"[&a {'x' * 30_000}{', *a' * 100}]", "limit of 2 MB"),
        ("#" * 2_000_001, "limit of 2 MB"),
        ("[" * 5000, "limit of 32 levels"),
        ("&a [*a]", "limit of 32 levels"),
    ],
    ids=["aliases", "merges", "long alias", "size", "nesting", "cycle"],
)
def test_yaml_beyond_the_limits(base, text, message):
    with pytest.raises(D3dsError, match=f"(?s)^--set model.settings.{{,250}}{message}"):
        load_config(base, [f"model.settings={text}"])
    base.write_text(text)
    with pytest.raises(D3dsError, match=f"base.yaml: .*{message}"):
        load_config(base)


def test_stages_cannot_multiply_a_config_without_limit(base):
    def with_stages(count, sources):
        stages = [{"name": f"s{n}"} for n in range(count)]
        return load_config(base, [f"stages={stages}", f"data.train={['x'] * sources}"])

    with pytest.raises(D3dsError, match="limit of 1,000"):
        with_stages(1001, 1)
    with pytest.raises(D3dsError, match="limit of 100,000 sources"):
        with_stages(200, 501)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "limit of 32 levels"),
        ('{"a":' * 40 + "1" + "}" * 40, "limit of 32 levels"),
        ('{"a": {"b": 1, "b": 2}}', "the key 'b' is given twice, as 1 and as 2"),
        ('{"a": ' + "9" * 5000 + "}", "too many digits"),
    ],
    ids=["unclosed", "nesting", "repeated", "digits"],
)
def test_json_that_is_refused(base, text, message):
    Path("it.json").write_text(text)
    with pytest.raises(D3dsError, match=f"it.json: .*{message}"):
        read_settings("it.json")
    with pytest.raises(D3dsError, match=f"it.json: .*{message}"):
        weights_by_step(MixConfig(weights="it.json"), ["a"], [1])


def test_every_path_knows_the_home(base):
    keys = "output deepspeed model.checkpoint order.score order.subset mix.weights mix.at.5"
    keys = [*keys.split(), "schedule.replay_from", "model.name"]
    overrides = ["model.architecture=null", "stages=[{name: a}]", *(f"{k}=~/{k}" for k in keys)]
    written = dump_config(load_config(base, overrides))
    assert "~" not in written
    assert all(f"{Path.home()}/{key}\n" in written for key in keys)
    assert load_config(base, ["output=./~/x"]).output == Path.cwd() / "~" / "x"


def test_options_know_the_home(base):
    Path.home().mkdir()
    (Path.home() / "in.jsonl").write_text('{"no": 2}\n{"no": 1}\n')
    (Path.home() / "o.yaml").write_text("score_field: no")
    cli("order", "~/in.jsonl", "~/out.jsonl", "--method=sort", "--config=~/o.yaml")
    assert (Path.home() / "out.jsonl").read_text() == '{"no": 1}\n{"no": 2}\n'


def test_a_leading_zero_does_not_mean_octal(base):
    base.write_text(BASE.replace("steps: 1", "steps: 0100"))
    assert load_to_train(base, []).train.steps == 100


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
@pytest.mark.parametrize(
    "command", ["train", "check", "compare --policies=shuffle,d3", "mix doremi --output=w.json"]
)
def test_the_config_of_a_copied_run_is_refused(base, carry, command):
    begin_run(load_config(base))
    carry("run", "copy")
    before = snapshot(Path.cwd())
    with pytest.raises(D3dsError, match=r"its output is run\. .* --set output=copy\."):
        cli(*command.split(), "copy/config.yaml")
    assert snapshot(Path.cwd()) == before


def test_the_ways_to_use_a_runs_config(base):
    begin_run(load_config(base))
    shutil.copytree("run", "copy")
    Path("link").symlink_to("run")
    for name in ("outside.yaml", "copy/longer.yaml"):
        shutil.copy("run/config.yaml", name)
    Path("run/next.yaml").write_text(BASE.replace("output: run", "output: next"))
    for name in ("run/config.yaml", "link/config.yaml", "outside.yaml"):
        assert load_to_train(Path(name), []).output == Path("run")
    assert load_to_train(Path("run/next.yaml"), []).output == Path("next")
    assert load_to_train(Path("copy/config.yaml"), ["output=copy"]).output == Path("copy")
    with pytest.raises(D3dsError, match="belongs to the run in copy"):
        load_to_train(Path("copy/longer.yaml"), [])


OTHER_VALUES = {"ascending": False, "layers": 7, "sections": 4, "ratio": 0.1, "jitter": 9}
OTHER_VALUES |= {"gumbel": 5, "front": 30, "back": 30, "front_is_high": True, "back_is_high": False}
OTHER_VALUES |= {"pacing": "root", "start_share": 0.5, "pacing_share": 0.3}


@pytest.mark.parametrize("method", [method for method in METHODS if method != "shuffle"])
def test_a_key_is_called_unused_exactly_when_the_order_stays_the_same(method):
    scores = np.random.default_rng(0).random(200)

    def order_of(order):
        if order.is_curriculum:
            return batches(replace(mixture([200], 4, 9), order=order, scores=lambda: scores), 9)
        return arrange(scores, order, 0)

    usual = order_of(OrderConfig(method=method, score="length"))
    for key, value in OTHER_VALUES.items():
        order = OrderConfig(method=method, score="length", **{key: value})
        unused = [name for name, _, reason in order.uses() if reason]
        assert unused == ([key] if np.array_equal(order_of(order), usual) else [])


def test_unused_keys_across_stages_and_in_a_resolved_config(base):
    base.write_text(BASE + "schedule: {policy: d3}")

    def unused(*overrides):
        return [warning.split()[0] for warning in unused_keys(load_config(base, overrides))]

    assert unused("order.score=length", "stages=[{name: a}, {name: b}]") == ["order.score"]
    stages = "stages=[{name: a}, {name: b, order: {method: sort}}]"
    assert unused("order.score=length", stages) == []
    sources = "[{path: x, weight: 1}]"
    weighted = [f"data.train={sources}", f"data.valid={sources}", "mix.weights={x: 1}"]
    assert unused(*weighted) == ["data.train.weight", "data.valid.weight"]
    base.write_text(dump_config(load_config(base, ["order.score=length", stages])))
    assert unused() == []


def test_check_warns_once(tmp_path):
    with logged_messages() as messages:
        shown = cli("check", write_config(tmp_path, order={"score": "length"}))
    assert "\n".join([shown, *messages]).count("order.score has no effect") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_weights_file_is_as_good_as_a_written_one(tmp_path, encoding):
    weights = {"weights": 1, "wiki": 3}
    write_weights(tmp_path / "ours.json", weights, loss=float("nan"))
    (tmp_path / "plain.json").write_text(json.dumps(weights), encoding=encoding)
    (tmp_path / "wrapped.json").write_text(json.dumps({"weights": weights}), encoding=encoding)
    for path in tmp_path.iterdir():
        blocks = weights_by_step(MixConfig(weights=path), ["wiki", "weights"], [1, 1])
        assert blocks == [(0, [0.75, 0.25])]


@pytest.mark.parametrize("weight", ["true", "-1", "NaN", "null", '"1,5"', "[1]"])
def test_a_bad_weight_is_named(tmp_path, weight):
    (tmp_path / "w.json").write_text(f'{{"law": {weight}, "wiki": 3}}')
    with pytest.raises(D3dsError, match=r"w\.json: weights\.law: should be"):
        weights_by_step(MixConfig(weights=tmp_path / "w.json"), ["law", "wiki"], [1, 1])
