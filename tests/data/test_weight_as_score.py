"""A field called `weight` is no flag where it is named as the records' score."""

import json

import pytest

from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.runs import cli, write_config


def test_a_field_called_weight_can_be_the_score(write, tmp_path):
    path = write("a.jsonl", [{"text": "x" * 15, "weight": weight} for weight in (0, -0.5, 2, 3)])
    data = {"train": str(path), "valid": [], "seq_len": 16}
    config = write_config(tmp_path, data=data, train={"batch_size": 1})
    with pytest.raises(D3dsError, match=r"a\.jsonl, line 2: .*weight"):
        Job(load_config(config), 1)
    ordered = load_config(config, ["order={method: sort, score_field: weight}"])
    assert len(Job(ordered, 1).listed[0].corpus) == 4
    output = tmp_path / "kept.npz"
    shown = cli("select", config, "--score-field=weight", "--threshold=1", "--output", output)
    assert json.loads(shown) == {"a": {"kept": 2, "of": 4}}
