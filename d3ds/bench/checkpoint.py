"""How long a checkpoint holds up training, against a save that is read back for its checksum."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from d3ds.backends.deepspeed.checkpoints import save_checkpoint
from d3ds.backends.deepspeed.writing import wait_for_checkpoint
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank, world_size
from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.bench.workload import llama, workload
from d3ds.data.tokens.cache import default_folder
from d3ds.files import sync, writing_to
from d3ds.run.manifest import file_checksum


def run(options: Options) -> list[Figure]:
    built_in = {
        "model": llama(16, 1, 16) if options.quick else llama(768, 8, 2048),
        "data": {"seq_len": 16},
        "train": {"batch_size": world_size()},
        "deepspeed": "zero3",
    }
    with workload(options, built_in) as load:
        load.train(1, policy="shuffle")  # gives Adam its state
        disk = load.job.config.output.parent if options.config else default_folder()
        folder = on_rank_zero(partial(_new_folder, disk))
        works: dict[str, Callable[[], object]] = {
            "read back": partial(_save_and_read_back, load.engine, folder),
            "pause": partial(_save_in_background, load.engine, folder),
            "write": wait_for_checkpoint,
            "removal": partial(on_rank_zero, partial(shutil.rmtree, folder)),
        }
        first = in_turns(works, 1)  # it allocates the host's buffers
        seconds = in_turns(works, 1 if options.quick else 7)
    before = seconds["read back"]
    return [
        figure(f"{load.label}: seconds to save, flush and read back", before),
        figure("background: pause over that", seconds["pause"] / before),
        figure("background: the first pause over that", first["pause"] / first["read back"]),
        figure(
            "background: until published, over that", (seconds["pause"] + seconds["write"]) / before
        ),
    ]


def _new_folder(parent: Path) -> Path:
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="bench-", dir=parent))


def _save_and_read_back(engine: Any, folder: Path) -> None:
    engine.save_checkpoint(str(folder), "foreground", save_latest=False)
    for path in sorted((folder / "foreground").iterdir())[rank() :: world_size()]:
        sync(path)
        file_checksum(path)
    from_all_ranks(None)  # training waits for the slowest rank


def _save_in_background(engine: Any, folder: Path) -> None:
    save_checkpoint(engine, folder, {}, background=True)
    from_all_ranks(None)
