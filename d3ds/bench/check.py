"""What `d3ds check` costs for configs that are large in one way each."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d3ds.bench.figures import Figure, Options, figure
from d3ds.check.preview import preview
from d3ds.config.loading import load_to_train
from d3ds.console import no_warnings

_MODEL = {"architecture": "gpt2", "settings": {"n_embd": 16, "n_layer": 1, "n_head": 2}}
_DOCUMENTS = 40


def run(options: Options) -> Iterator[Figure]:
    """Measure CPU time, with the modules imported and the files tokenised."""
    sizes, rounds = ((3, 5), 1) if options.quick else ((300, 1000), 3)
    with tempfile.TemporaryDirectory(dir=".") as scratch, no_warnings():
        for name, config in write_configs(Path(scratch).absolute(), *sizes).items():
            seconds = [seconds_to_check(config) for _ in range(1 + rounds)]
            yield figure(f"{name}: seconds", seconds[1:])


def write_configs(folder: Path, stages: int, sources: int) -> dict[str, Path]:
    """Write the configs and their data. Each stage has a source of its own."""
    files = [str(folder / f"source-{number}.jsonl") for number in range(max(stages, sources))]
    for number, file in enumerate(files):
        texts = (f"document {n} of source {number}, padded".ljust(63) for n in range(_DOCUMENTS))
        _write_lines(Path(file), [{"text": text} for text in texts])
    _write_lines(folder / "exclude.jsonl", [{"file": file, "line": 7} for file in files[:sources]])
    listed = [
        {"name": f"stage-{number}", "data": {"train": file}, "replay": 0.2}
        for number, file in enumerate(files[:stages])
    ]
    excluding = {"train": files[:sources], "exclude": str(folder / "exclude.jsonl")}
    sections: dict[str, dict[str, Any]] = {
        "10^12 steps": {"data": {"train": files[:2]}, "train": {"steps": 10**12}},
        f"{stages} stages with replay": {"data": {}, "stages": listed},
        f"exclusions in {sources:,} sources": {"data": excluding},
    }
    configs = {}
    for number, (name, own) in enumerate(sections.items()):
        values = {"model": _MODEL, "train": {"steps": 10}, "output": str(folder / "run")} | own
        values["data"] = own["data"] | {"seq_len": 32, "cache": str(folder / "cache")}
        configs[name] = _write_lines(folder / f"config-{number}.yaml", [values])
    return configs


def seconds_to_check(config: Path) -> float:
    started = time.process_time()
    preview(load_to_train(config, []), ranks=1, amend=False, gpu_gb=None, logged=())
    return time.process_time() - started


def _write_lines(path: Path, records: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
