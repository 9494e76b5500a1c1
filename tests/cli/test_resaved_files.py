"""Settings, lists and queries as other tools save them: the same result, or the cause."""

import json
import re
from types import SimpleNamespace
from unicodedata import normalize

import pytest

from d3ds.blame import query
from d3ds.config.loading import load_config
from d3ds.config.order import MixConfig
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.job.deepspeed_json import read_settings, reconcile
from d3ds.job.job import Job
from d3ds.order.weights import weights_by_step
from tests.support.runs import write_config, write_records


@pytest.mark.parametrize(
    "text",
    [
        "model:\n  architecture:\xa0gpt2\n  settings: {}\n",
        "model:\n\xa0\xa0- a\n  - b: 1\n",
    ],
)
def test_a_no_break_space_is_found_on_its_own_line(tmp_path, text):
    (path := tmp_path / "my.yaml").write_text(text)
    with pytest.raises(D3dsError, match=r"line 2: YAML needs plain spaces, .*\\xa0"):
        load_config(path)


def test_whole_numbers_with_a_point_in_a_deepspeed_json(tmp_path):
    given = {"gradient_accumulation_steps": 2.0, "zero_optimization": {"stage": 2.0}}
    (path := tmp_path / "ds.json").write_text(json.dumps(given))
    settings = read_settings(str(path))
    assert json.dumps(settings) == json.dumps(given).replace(".0", "")
    assert reconcile(load_config(write_config(tmp_path)), settings, 1).train.micro_batch_size == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"gradient_clipping": NaN}', ": gradient_clipping should be a number, not NaN"),
        ('{"gradient_clipping": Infinity}', ": gradient_clipping should be a number, not Infinity"),
        ('{"train_batch_size": "n/a"}', ': train_batch_size should be a number, not "n/a"'),
        ('{"optimizer": {"params": {"eps": NaN}}}', ": optimizer.params.eps should be a number"),
        (" \n", " is empty"),
    ],
)
def test_a_deepspeed_json_is_refused_under_its_own_key(tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(D3dsError, match=re.escape(f"ds.json{message}")):
        read_settings(str(path))


@pytest.mark.parametrize("version", [1.0, "1"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_weights_that_another_tool_has_rewritten(tmp_path, version, form):
    record = {"format_version": version, "weights": {"law": "1", "café": 3.0}}
    (path := tmp_path / "weights.json").write_text(json.dumps(record))
    names = [normalize(form, "café"), "law"]
    assert weights_by_step(MixConfig(weights=path), names, [1, 1]) == [(0, [0.75, 0.25])]


@pytest.mark.parametrize(
    "save",
    [
        lambda entries: "\r".join(map(json.dumps, entries)),
        lambda entries: json.dumps(entries),
        lambda entries: json.dumps(entries, indent=2),
    ],
)
def test_exclusions_with_other_line_ends_or_as_an_array(tmp_path, save):
    config, path = write_config(tmp_path), tmp_path / "exclude.json"
    letters = str(tmp_path / "data" / "letters.train.jsonl")
    path.write_bytes(save([{"file": letters, "line": line} for line in (2, 5)]).encode())
    [stage] = Job(load_config(config, [f"data.exclude={path}"]), ranks=1).listed
    assert list(stage.history[0].masks.excluded.values()) == [[(1, 0, 16), (4, 0, 16)]]


def test_a_slip_in_a_list_of_exclusions_is_quoted(tmp_path):
    (path := tmp_path / "exclude.jsonl").write_text('{"file": "a", "line": 1}\n\n// checked\n')
    with pytest.raises(D3dsError, match=r"line 3: this is not valid JSON .*// checked"):
        Exclusions([path], load_tokenizer("bytes"))


def test_a_query_may_use_the_runs_text_field_and_is_told_of_no_option_that_blame_lacks(tmp_path):
    config = load_config(write_config(tmp_path), ["data.train=[{path: x, text_field: body}]"])
    subject = SimpleNamespace(config=config, run=None, tokenizer=load_tokenizer("bytes"))
    for field in ("text", "body"):
        [sample] = query._read(write_records(tmp_path / "query.jsonl", [{field: "hi"}]), subject)
        assert sample.input_ids.tolist() == [*b"hi", 256]
    with pytest.raises(D3dsError, match=r"--query: .*line 1: .*'note'.*Write each") as refusal:
        query._read(write_records(tmp_path / "query.jsonl", [{"note": "hi"}]), subject)
    assert not re.search("text-field|skip-broken", str(refusal.value))
