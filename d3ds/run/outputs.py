"""Keeping a command's output off the files of any run, and off the command's own inputs."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from d3ds.config.run import RUN_RECORD, RunConfig
from d3ds.data.prefix import SUFFIXES, member
from d3ds.data.readers.sources import find_shards
from d3ds.errors import D3dsError
from d3ds.run.comparison import COMPARISON, VERDICTS
from d3ds.store.arrays import METADATA
from d3ds.store.reader import STORE_NAME

_COMPARISON = (COMPARISON, VERDICTS, "report.html")
_OWN_NAMES = {
    RUN_RECORD: (
        *(RUN_RECORD, STORE_NAME, "config.yaml", "metrics.jsonl", "summary.json", "timeline.jsonl"),
        *("eval.json", "model", "checkpoints", "logs", "rewound", "abandoned", "mix", ".lock*"),
        *_COMPARISON,
    ),
    VERDICTS: _COMPARISON,
    METADATA: ("*",),  # a store, also that of `attach`
    "d3ds_scheduler.json": ("*",),  # a checkpoint of Trainer
    "*_model_states.pt": ("*",),  # one of DeepSpeed
}
"""By a file that marks a folder: the names in it that belong to a run, written yet or not."""


def check_output(output: Path, inputs: Iterable[object] = ()) -> None:
    """Refuse `output` if it is a run's own file, or is one of `inputs` or a file below one."""
    places = _places(output)
    for path in (inner for place in places for inner in (place, *place.parents)):
        for mark, names in _OWN_NAMES.items():
            if any(fnmatchcase(path.name, n) for n in names) and any(path.parent.glob(mark)):
                raise D3dsError(
                    f"{output} belongs to the run's own files in {path.parent}. "
                    "Choose another name for the output."
                )
    if not output.exists():
        return
    for read in (path for path in inputs if isinstance(path, Path) and path.exists()):
        if output.samefile(read) or read.resolve() in output.resolve().parents:
            raise D3dsError(
                f"{output} is an input of this command, which reads {read}. "
                "Choose another name for the output."
            )


def inputs_of(path: Path, config: RunConfig) -> Iterator[object]:
    """List the files and folders that a command reads for `config`, which came from `path`."""
    yield from (path, config.model.checkpoint)
    names = [config.deepspeed, config.model.name, config.data.tokenizer]
    for phase in config.phases:
        yield from (phase.data.exclude, phase.order.subset, phase.mix.weights)
        yield from phase.mix.at.values()
        names += [phase.order.score, *(str(p).rpartition(":")[0] for p in phase.schedule.policies)]
        for source in (*phase.data.train, *phase.data.valid, *phase.data.target):
            for shard in find_shards(source):
                yield from shard.contents
                yield from (member(shard.origin, suffix) for suffix in SUFFIXES if not shard.files)
    yield from (Path(name).expanduser() for name in names if name)


def _places(path: Path) -> list[Path]:
    """Follow a path's links in turn, since a run's `checkpoints` may lead to another disk."""
    path = path.absolute()
    ends = (path, *path.parents)
    places = (Path(os.path.realpath(end), path.relative_to(end)) for end in ends)
    return [Path(os.path.normpath(place)) for place in places]
