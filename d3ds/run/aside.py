"""Reading `rewound/N`: the steps that a rewind has set aside."""

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from d3ds.run.record import RECORD
from d3ds.run.rewind import REWOUND
from d3ds.run.timeline import TIMELINE, read_timeline
from d3ds.store.arrays import METADATA
from d3ds.store.losses import LossLog
from d3ds.store.reader import LOG, STORE_NAME, Store, find_root, open_stages


@dataclass(frozen=True)
class SetAside:
    folder: Path
    run: Path | None
    """The run of `d3ds train` that it lies in, if it does."""
    step: int
    """The step that the run went back to. The folder has the later ones."""

    @classmethod
    def holding(cls, path: Path) -> "SetAside | None":
        """Find the one that `path` lies in. A copy of one is known by its lack of a config."""
        real = path.resolve()
        for folder in (real, *real.parents[:2]):  # a stage's store is two folders down
            is_listed = folder.parent.name == REWOUND and folder.name.isdecimal()
            if is_listed and (folder.parents[1] / RECORD).is_file():
                events = read_timeline(folder.parents[1]).events
                steps = [e["step"] for e in events if e.get("folder") == f"{REWOUND}/{folder.name}"]
                return cls(folder, folder.parents[1], steps[-1] if steps else _first_held(folder))
            is_copy = (folder / TIMELINE).is_file() and not (folder / "config.yaml").is_file()
            if (is_listed or is_copy) and (folder / STORE_NAME).is_dir():
                return cls(folder, None, _first_held(folder))
        return None


def has_store(path: Path) -> bool:
    """Whether `stores_of` will find anything. A run that is still starting has no store."""
    return (find_root(path) / METADATA).exists() or any(path.glob(f"{STORE_NAME}/*/{LOG}"))


def stores_of(path: Path) -> tuple[int, dict[str, Store]]:
    """Return the steps before the first store, and the stores by stage.

    This is `open_stages`, but also for a `rewound/N`, which lacks the stages that the run kept.
    """
    root = find_root(path)
    if not (root / METADATA).exists():
        stages = read_timeline(root.parent).stages if root.name == STORE_NAME else {}
        if held := [name for name in stages if (root / name / METADATA).exists()]:
            return stages[held[0]]["first_step"], {name: Store(root / name) for name in held}
    return 0, open_stages(path)


def _first_held(folder: Path) -> int:
    """Find the first step whose samples' losses are in the folder, or 0 if it has none."""
    if not (folder / STORE_NAME).is_dir():
        return 0
    first_step, stores = stores_of(folder)
    store = next(iter(stores.values()))
    steps, losses = store.progress()["trained_steps"], LossLog(store.root)
    own = bisect_left(range(steps), True, key=lambda step: losses.samples(step) is not None)
    return first_step + (own if own < steps else 0)
