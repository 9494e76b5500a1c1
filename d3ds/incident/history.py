"""What each step of a run trained on, and with what loss."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.data.samples.origins import DocumentSpan
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.errors import D3dsError
from d3ds.incident.samples import Samples
from d3ds.incident.texts import Texts
from d3ds.rows import piece_of, pieces_in, samples_of, shifts_of
from d3ds.run.aside import stores_of
from d3ds.run.settings import StageSettings, read_settings
from d3ds.run.timeline import read_timeline
from d3ds.store.log import DamageError
from d3ds.store.losses import LossLog
from d3ds.store.reader import STORE_NAME, Store


class StageHistory:
    """The steps that one stage has trained, numbered from 0 within it."""

    def __init__(self, run: Path, name: str, store: Store, first_step: int) -> None:
        self.run, self.name, self.store, self.first_step = run, name, store, first_step
        self.steps: int = store.progress()["trained_steps"]
        self.losses = LossLog(store.root)
        # The step that ended the run was never counted, and most needs a look.
        if self.losses.is_infinite(self.steps):
            self.steps += 1

    @cached_property
    def samples(self) -> Samples | None:
        return Samples.of_stage(self.run, self.name, self.store)

    def kept_text(self, sample: int) -> str | None:
        """Return the text of a sample or piece of a user's loop, if the cache has it."""
        return self._texts.text(sample) if self._texts else None

    @cached_property
    def _texts(self) -> Texts | None:
        return Texts.of_store(self.store.root)

    @cached_property
    def sources(self) -> list[tuple[str, int]]:
        """Each source's name and number of samples. Empty where `attach` had a single dataset."""
        listed = read_timeline(self.run).stages.get(self.name) or self.store.attributes
        return list(listed.get("sources", []))

    def trained_documents(self, step: int, sample: int) -> list[DocumentSpan]:
        """Return the documents in a sample or piece, less those that the step had excluded."""
        assert self.samples is not None
        settings = next((t for t in reversed(self._settings) if t.first_step <= step), None)
        if settings is None:
            return self.samples.pieces(sample)
        return self.samples.pieces(sample, settings.excluded_in)

    @cached_property
    def _settings(self) -> list[StageSettings]:
        return read_settings(self.run).get(self.name, [])

    def context_changes(self) -> list[int]:
        """Return the steps at which a context ramp gives the rows another length."""
        firsts = [step for step, _ in self.store.batch_sizes() if step < self.steps]
        if len(firsts) < 2:
            return []
        pieces = {}
        for step in firsts:
            with suppress(DamageError):  # `rewound/N` lacks the ids of the steps that were kept
                pieces[step] = pieces_in(next(self.store.rows(step, step + 1)))
        return [
            step for before, step in pairwise(firsts) if pieces.get(before, 0) != pieces.get(step)
        ]

    def source_of(self, ids: np.ndarray) -> np.ndarray:
        """Return the index in `sources` of each sample's source."""
        return np.searchsorted(self._ends, samples_of(ids), side="right")

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum([size for _, size in self.sources])

    def identify(self, sample: int) -> dict[str, Any]:
        """Return a sample's id and source, and in a user's loop its index in that dataset."""
        (number, count), shift, sample = piece_of(sample), shifts_of(sample), samples_of(sample)
        piece = {"piece": number, "pieces_per_sample": count} if count > 1 else {}
        piece |= {"shift": shift} if shift else {}
        if self.samples is not None:  # which spares `show` the timeline of a long run
            return {"sample": sample, "source": self.samples.source(sample)} | piece
        which = int(self.source_of(np.array(sample)))
        index = sample - sum(size for _, size in self.sources[:which])
        source = self.sources[which][0] if self.sources else None
        return {"sample": sample, "source": source, "index": index} | piece


def read_history(path: Path) -> list[StageHistory]:
    """Read the stages of a run or a store, in training order. It may still be training."""
    run, stages = path.parent if path.name == STORE_NAME else path, list[StageHistory]()
    first_step, stores = stores_of(path)
    for name, store in stores.items():
        stages.append(StageHistory(run, name, store, first_step))
        first_step += stages[-1].steps
    return stages


def samples_of_step(path: Path, step: int) -> Iterator[dict[str, Any]]:
    """Yield what `d3ds show` prints. `step` is from 1, in the whole run."""
    stages = read_history(path)
    stage = next((s for s in stages if 0 < step - s.first_step <= s.steps), None)
    if stage is None:
        trained = sum(stage.steps for stage in stages)
        first = stages[0].first_step if stages else 0
        has = f"steps {first + 1} to {first + trained}" if trained else "no step yet"
        raise D3dsError(f"--step {step}: {path} has trained {has}")
    own, samples = step - stage.first_step - 1, stage.samples
    [ids], records = stage.store.rows(own, own + 1), stage.losses.samples(own)
    for place, sample in enumerate(fetching_ahead(samples, ids.tolist())):
        loss = np.nan if records is None else records["loss"][place]
        text, documents = stage.kept_text(sample), []
        if samples:
            tokens, pieces = samples.tokens(sample), stage.trained_documents(own, sample)
            text = samples.decode(
                np.hstack([tokens[:0], *(tokens[p.start : p.stop] for p in pieces)])
            )
            documents = [piece.origin.as_json() for piece in pieces]
        yield stage.identify(sample) | {
            "loss": float(str(loss)) if np.isfinite(loss) else None,  # the digits of a float32
            "text": text,
            "documents": documents,
        }
