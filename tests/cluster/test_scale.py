"""`d3ds bench scale` runs. Its bytes are asserted, and its times never."""

import json

from tests.support.runs import cli


def test_a_checkpoints_extra_bytes_grow_linearly_to_512_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("bench", "scale", "--quick", "--json", "out.json")
    figures = json.loads((tmp_path / "out.json").read_text())["benchmarks"]["scale"]
    found = {figure["name"]: figure["median"] for figure in figures}
    for policy in ("shuffle", "d3"):
        name = f"{policy}, extra kB in a checkpoint, for each rank"
        assert 10 < found[f"{name}: 512 ranks"] < found[f"{name}: 8 ranks"]  # generators take 10
