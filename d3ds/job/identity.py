"""What `run.json` records of a config, and how a later config differs from that."""

from collections.abc import Iterable
from typing import Any

from d3ds.config.order import STEERING_KEYS, MixConfig
from d3ds.data.digest import digest_of
from d3ds.errors import D3dsError
from d3ds.job.opened import OpenedData
from d3ds.job.stages import Stage
from d3ds.order.weights import weights_by_step
from d3ds.plan.position import digest
from d3ds.store.identity import changes

Identity = dict[str, dict[str, Any]]
"""Values by config key: under `run` for the whole run, and under `stage NAME` for each stage."""

_ORDER, _ORDERS_LENGTH = "order or its scores", "the length, which that order depends on,"
_DRAWING = (
    *("data.train", "the weights of data.train", "data.seq_len", "data.packing"),
    *("data.shift_cuts", "data.unmixed_batches", "data.exclude"),
    *("mix", _ORDER, _ORDERS_LENGTH, "order.subset"),
    *("train.batch_size", "train.batch_ramp", "train.context_ramp", "replay", "blend_steps"),
)
"""The keys that change which samples a step holds."""
_AMENDABLE = (*_DRAWING, "data.mask_repeats", "train.skip_steps")


def stage_identity(stage: Stage, data: OpenedData) -> dict[str, Any]:
    """Return what a resume must notice a change of. `stage` is planned as for a new run."""
    config, settings, order = stage.config, stage.history[-1], stage.config.order
    parts = data.train(config.data)
    kept = [source.subset for source in stage.order.sources[: len(parts)]]
    sizes = [len(part) if k is None else int(k.sum()) for part, k in zip(parts, kept, strict=True)]
    mix = by_scores = subset = None
    if config.mix != MixConfig():
        mix = digest_of(weights_by_step(config.mix, [part.name for part in parts], sizes))
    if config.mix.steer:
        target = [part.fingerprint for part in data.parts(config.data, "target")]
        mix = digest_of(mix, config.mix.model_dump(include=set(STEERING_KEYS)), target)
    if order.needs_scores and stage.order.scores:
        keys = order.model_dump(exclude={"score", "subset"}, exclude_defaults=True)
        by_scores = digest_of([keys, digest(stage.order.scores()[: sum(map(len, parts))])])
    if order.subset is not None:
        subset = digest(stage.order.subset_ids()[: sum(sizes)])
    firsts, batch_sizes = zip(*settings.batch_sizes, strict=True)
    ramp = list(zip(firsts[1:], batch_sizes, strict=False))
    excluded, train, pieces = settings.masks.excluded, config.train, stage.order.segments.pieces
    return {
        "data.seq_len": config.data.seq_len,
        "data.packing": config.data.packing,
        "data.separate_documents": config.data.separate_documents or None,
        "data.shift_cuts": None if config.data.shift_cuts else False,
        "data.unmixed_batches": config.data.unmixed_batches,
        "data.train": digest_of([part.fingerprint for part in parts]),
        "the weights of data.train": digest_of([part.weight for part in parts]),
        "train.batch_size": train.batch_size,
        "train.batch_ramp": digest_of(ramp) if ramp else None,
        "train.context_ramp": digest_of(pieces) if len(pieces) > 1 else None,
        **{f"schedule.{key}": value for key, value in stage.schedule.identity().items()},
        "mix": mix,
        _ORDER: by_scores,
        _ORDERS_LENGTH: by_scores and (train.steps or train.epochs or train.tokens),
        "order.subset": subset,
        "replay": config.replay,
        "blend_steps": config.blend_steps,
        "data.exclude": digest_of(sorted(excluded.items())) if excluded else None,
        "data.mask_repeats": config.data.mask_repeats,
        "train.skip_steps": digest_of(train.skip_steps) if train.skip_steps else None,
    }


class Changes:
    """How an identity differs from the recorded one, for the run and the stages that have `begun`.

    It is false if nothing has changed. `where` begins its refusals.
    """

    def __init__(
        self, recorded: Identity, current: Identity, begun: Iterable[str], where: str
    ) -> None:
        self.by_stage: dict[str, list[str]] = {}
        """The changed keys that an amendment can take."""
        self.others: list[str] = []
        self._where = where
        self._words: dict[str, tuple[str, str]] = {}  # by key: the first stage, and how it changed
        for part, stage in [("run", ""), *((f"stage {name}", name) for name in begun)]:
            if part in recorded and part not in current:
                self.others.append("the stages")
                self._words[part] = ("", f"stage '{stage}' has begun, and is no longer listed")
            elif part in recorded:
                for key, words in changes(recorded[part], current[part]).items():
                    keys = self.by_stage.setdefault(stage, []) if key in _AMENDABLE else self.others
                    keys.append(key)
                    self._words.setdefault(key, (stage, words))

    def __bool__(self) -> bool:
        return bool(self._words)

    def redraws(self, stage: str) -> bool:
        return any(key in _DRAWING for key in self.by_stage.get(stage, ()))

    def refusal(self, advice: str) -> D3dsError:
        """Make an error that names all that has changed."""
        stage = next((stage for stage, _ in self._words.values()), "")
        where = self._where + (f", stage '{stage}'" if stage else "")
        changed = "; ".join(words for _, words in self._words.values())
        return D3dsError(f"{where}: {'. '.join(filter(None, [changed, advice]))}")
