"""The sources of a run's config, each opened only once however many stages read it."""

from typing import Any

from d3ds import migrations
from d3ds.config.data import DataConfig
from d3ds.config.run import RunConfig
from d3ds.data.samples.corpus import open_parts
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.samples.parts import Cut, SourceDataset
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.plan.schedule import Schedule
from d3ds.run.record import RECORD, has_saved_weights, read_record
from d3ds.run.settings import data_section

_KINDS = {"train", "valid", "target"}


class OpenedData:
    """Opens the lists of sources in `data:` sections, and remembers them."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self._vocab_size = tokenizer, vocab_size
        lists = dict.fromkeys(phase.data.exclude for phase in config.phases if phase.data.exclude)
        self.exclusions = Exclusions(lists, tokenizer, config.data.cache)
        self._has_old_fingerprints = _has_old_fingerprints(config)
        self._opened: dict[str, list[SourceDataset]] = {}
        self._recut: dict[tuple[SourceDataset, Cut], SourceDataset] = {}
        self._sections: dict[int, tuple[DataConfig, dict[str, Any]]] = {}
        held = (self.parts(p.data, kind) for p in config.phases for kind in ("valid", "target"))
        self._held_out = list(dict.fromkeys(part for parts in held for part in parts))

    def train(self, data: DataConfig) -> list[SourceDataset]:
        return self.parts(data, "train")

    def parts(self, data: DataConfig, kind: str) -> list[SourceDataset]:
        """Return the sources under `kind`: train, valid or target."""
        name = data.model_dump_json(exclude=_KINDS - {kind} | {"exclude", "mask_repeats"})
        if name not in self._opened:
            parts = open_parts(
                getattr(data, kind),
                data,
                self.tokenizer,
                vocab_size=self._vocab_size,
                held_out=self._held_out if kind == "train" else (),
            )
            self._opened[name] = list(map(self._as_recorded, parts))
        return self._opened[name].copy()

    def recut(self, part: SourceDataset, data: DataConfig) -> SourceDataset:
        """Return a source cut into samples as the section `data` cuts its own."""
        cut = Cut(data.seq_len, data.packing)
        if (part, cut) not in self._recut:
            self._recut[part, cut] = self._as_recorded(part.recut(cut))
        return self._recut[part, cut]

    def section(self, data: DataConfig) -> dict[str, Any]:
        """Return `data_section(data)`. Each later stage that replays these sources records it."""
        if id(data) not in self._sections:
            self._sections[id(data)] = data, data_section(data)
        return self._sections[id(data)][1]

    def _as_recorded(self, part: SourceDataset) -> SourceDataset:
        if self._has_old_fingerprints:
            part.fingerprint = migrations.sampled_fingerprint(part)
        return part


def _has_old_fingerprints(config: RunConfig) -> bool:
    """Tell whether the config's run, or the run that it replays, began with the first release's."""
    runs = [config.output] if has_saved_weights(config.output) else []
    if (replayed := Schedule(config.schedule).follows) is not None:
        runs += [replayed, *replayed.resolve().parents[:2]]  # it may name a store
    run = next((run for run in runs if (run / RECORD).is_file()), None)
    return run is not None and bool(read_record(run).get("sampled_fingerprints"))
