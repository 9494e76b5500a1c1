"""The token files that a config or a run reads, each once however many stages list it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from d3ds.config.loading import load_config
from d3ds.config.run import RUN_RECORD, RunConfig
from d3ds.console import log, no_warnings
from d3ds.data.samples.exclusions import file_keys
from d3ds.data.samples.origins import Documents, Origin, Origins
from d3ds.data.samples.parts import Extent, SourceDataset
from d3ds.data.tokens.tokenizer import Tokenizer, load_tokenizer
from d3ds.errors import D3dsError
from d3ds.find.blocks import Blocks
from d3ds.find.words import Vocabulary
from d3ds.incident.first_release import ANY_VOCABULARY
from d3ds.incident.history import StageHistory, read_history
from d3ds.run.rewind import REWOUND
from d3ds.run.settings import StageSettings, read_settings


class Holder(NamedTuple):
    """A source of a stage that has begun, and the number of one of its extents."""

    stage: StageHistory
    settings: list[StageSettings]
    first_id: int
    part: SourceDataset
    origins: Origins
    which: int

    def is_excluded(self, step: int, place: int, token: int) -> bool:
        """Whether `data.exclude` covered a token of the source's sample at a step of the stage."""
        begun = [own for own in self.settings if own.first_step <= step]
        spans = begun[-1].excluded_in(self.first_id + place) if begun else []
        return any(span.start <= token < span.stop for span in spans)


@dataclass(eq=False)
class SearchedFile:
    """The documents of one source in one token file."""

    source: str
    extent: Extent
    documents: Documents
    holders: list[Holder] = field(default_factory=list)
    excluded: set[int] = field(default_factory=set)
    """The numbers of the documents that `data.exclude` lists."""
    is_removed: bool = True
    """Whether an amendment has taken it out of every stage."""

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.extent.file, self.extent.domain, self.extent.shard.is_flat)

    @cached_property
    def keys(self) -> dict[str, str]:
        """For each file that its documents come from, a key that the file's copies share."""
        file, _, shard, _ = self.extent
        paths = (str(path.absolute()) for path in shard.contents)
        return dict(zip(paths, file_keys(shard, file), strict=True))


class Sources:
    """All that is searched. A run's `tokenizer` is slow to load, and seldom needed."""

    def __init__(
        self, vocabulary: Vocabulary, tokenizer: Callable[[], Tokenizer], is_run: bool = False
    ) -> None:
        self.vocabulary, self.tokenizer, self.is_run = vocabulary, tokenizer, is_run
        self._files: dict[object, SearchedFile] = {}

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Sources":
        return cls(Vocabulary(tokenizer.decoder_state()), lambda: tokenizer)

    @property
    def files(self) -> list[SearchedFile]:
        return list(self._files.values())

    def add(
        self,
        part: SourceDataset,
        origins: Origins,
        excluded: Iterable[Origin] = (),
        is_removed: bool = False,
    ) -> list[SearchedFile]:
        files = []
        for extent, documents in zip(part.extents, origins.documents, strict=True):
            _, domain, shard, _ = extent
            if domain.highest_id >= self.vocabulary.size:
                raise D3dsError(
                    f"{shard.origin}: token id {domain.highest_id} is beyond the tokenizer's "
                    f"{self.vocabulary.size:,}, so its text is not known. Name the tokenizer that "
                    "wrote it in data.tokenizer"
                )
            key = tuple(str(path.absolute()) for path in shard.contents), domain
            files.append(self._files.setdefault(key, SearchedFile(part.name, extent, documents)))
            files[-1].is_removed &= is_removed
        for which, number in (pair for origin in excluded for pair in origins.numbers_of(origin)):
            files[which].excluded.add(number)
        return files


def open_sources(path: Path, overrides: tuple[str, ...]) -> Sources:
    if not path.exists():
        raise D3dsError(f"{path}: there is no such run or config")
    if not path.is_dir():
        return _add_listed(None, load_config(path, overrides))
    if overrides:
        raise D3dsError(f"--set is for a config, and {path} is a folder")
    return _of_run(path)


def _add_listed(sources: Sources | None, config: RunConfig, begun: Iterable[str] = ()) -> Sources:
    """Add the sources of a config's stages, and tokenise what the cache lacks."""
    # These take seconds to import, which a run's search is spared.
    from d3ds.job.opened import OpenedData
    from d3ds.job.seq_len import with_seq_len

    tokenizer = load_tokenizer(config.tokenizer_name)
    config = with_seq_len(config, tokenizer, None)
    data = OpenedData(config, tokenizer, ANY_VOCABULARY)
    sources = sources or Sources.of(tokenizer)
    for phase in config.phases:
        for part in data.train(phase.data) if phase.name not in begun else ():
            sources.add(part, Origins(part), data.exclusions.origins_in(part))
    return sources


def _of_run(path: Path) -> Sources:
    if path.resolve().parent.name == REWOUND:
        raise D3dsError(f"{path} holds only steps that were set aside. Name the run itself")
    stages, sources = read_history(path), None
    settings = read_settings(stages[0].run) if stages else {}
    for stage in stages:
        if (samples := stage.samples) is None:
            raise D3dsError(
                f"{path} was trained by `attach` or Trainer, on a dataset that d3ds cannot open. "
                "To search its files, list them in a config's data.train and name that config. "
                "`d3ds ledger` gives the steps of the dataset's samples"
            )
        sources = sources or Sources(Vocabulary(samples.spelling), samples.tokenizer, is_run=True)
        own = settings.get(stage.name, [])
        spans = own[-1].masks.excluded if own else {}
        for first_id, part, origins, is_removed in samples.sources():
            excluded = [
                piece.origin
                for sample, start, _ in spans.get(part.fingerprint, [])
                for piece in origins.in_sample(sample)
                if piece.start == start
            ]
            for which, file in enumerate(sources.add(part, origins, excluded, is_removed)):
                file.holders.append(Holder(stage, own, first_id, part, origins, which))
    if sources is None:
        raise D3dsError(f"{path} has not begun to train. Name its config")
    _add_later_stages(sources, stages)
    return sources


def _add_later_stages(sources: Sources, stages: list[StageHistory]) -> None:
    """Only its config tells what a run will read in the stages that have not begun."""
    run, begun = stages[0].run, [stage.name for stage in stages]
    if begun == [""] or not (run / RUN_RECORD).is_file():
        return
    config = load_config(run / "config.yaml")
    if later := [phase.name for phase in config.phases if phase.name not in begun]:
        log.info("also searching the stages that have not begun: %s", ", ".join(later))
        try:
            with no_warnings():  # training has given them
                _add_listed(sources, config, begun)
        except D3dsError as error:  # its paths may be relative to another folder
            log.warning("the stages that have not begun are left out: %s", error)
