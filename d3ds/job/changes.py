"""How a config differs from the one that a run has trained with, and what can be amended."""

from collections.abc import Iterable
from typing import Any

from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.store.writer import describe_change

_DRAWING = (
    *("data.train", "the weights of data.train", "mix", "train.batch_size"),
    *("train.batch_ramp", "replay", "blend_steps"),
)
"""The keys of a stage's identity that change which samples a step holds."""
AMENDABLE = (*_DRAWING, "data.exclude", "data.mask_repeats", "train.skip_steps")


class Changes:
    """Of the run as a whole, and of the stages that have `begun`. It is false if there are none."""

    def __init__(self, job: Job, record: dict[str, Any], begun: Iterable[str]) -> None:
        self._job, recorded = job, record["identity"]
        self.by_stage: dict[str, list[str]] = {}
        """The keys that an amendment can take."""
        self.others: list[str] = []
        self._words: dict[str, tuple[str, str]] = {}  # by key: the first stage, and how it changed
        for part, stage in [("run", ""), *((f"stage {name}", name) for name in begun)]:
            if part in recorded and part not in job.identity:
                self.others.append("the stages")
                self._words[part] = ("", f"stage '{stage}' has begun, and is no longer listed")
            for key, value in job.identity.get(part, {}).items() if part in recorded else ():
                if (before := recorded[part].get(key)) != value:
                    keys = self.by_stage.setdefault(stage, []) if key in AMENDABLE else self.others
                    keys.append(key)
                    self._words.setdefault(key, (stage, describe_change(key, before, value)))

    def __bool__(self) -> bool:
        return bool(self._words)

    def redraws(self, stage: str) -> bool:
        return any(key in _DRAWING for key in self.by_stage.get(stage, ()))

    def refusal(self, advice: str) -> D3dsError:
        """It names all that has changed."""
        stage = next((stage for stage, _ in self._words.values()), "")
        where = f"cannot go on with the run in {self._job.config.output}"
        where += f", stage '{stage}'" if stage else ""
        changed = "; ".join(words for _, words in self._words.values())
        return D3dsError(f"{where}: {'. '.join(filter(None, [changed, advice]))}")
