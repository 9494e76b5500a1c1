"""Defines the `data:` section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    model_validator,
)

from d3ds.config.section import Section


class SourceConfig(Section):
    """One entry of a list of sources. A path alone stands for `{path: ...}`."""

    path: str
    """A file, folder, glob or token-file prefix, on a disk or at a URL; or a hub dataset's name."""
    name: str | None = None
    """What metrics call it. Default: each file's name up to its first dot."""
    weight: PositiveFloat | None = None
    """Its share of the samples, relative to the other weights. Give every source one, or none."""
    text_field: str | None = None
    """The field to read as plain text. Default: `text`, unless the records are conversations."""
    domain_field: str | None = None
    """A field, such as `meta.pile_set_name`, whose values split this entry into sources."""
    config: str | None = None
    """The config of a Hugging Face dataset, such as `sample-10BT`."""
    split: str | None = None
    """The split of a Hugging Face dataset. Default: its only one or, in `data.train`, `train`."""
    revision: str | None = None
    """The branch, tag or commit of a dataset on the hub."""
    dtype: Literal["uint8", "uint16", "uint32", "uint64"] | None = None
    """The type of the ids in a bare token file. Default: told from its first 64 KiB."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | Path) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _all_weighted_or_none(sources: list[SourceConfig]) -> list[SourceConfig]:
    bare = [source.path for source in sources if source.weight is None]
    if 0 < len(bare) < len(sources):
        raise ValueError(f"{bare[0]} has no weight; give every source one, or none")
    return sources


Sources = Annotated[
    list[SourceConfig], BeforeValidator(_as_list), AfterValidator(_all_weighted_or_none)
]


class DataConfig(Section):
    """The sources, and how they are cut into samples."""

    train: Sources = Field(min_length=1)
    """The sources to train on: paths, or `{path, name, weight}`."""
    valid: Sources = Field(default_factory=list)
    """The sources to validate on. Each gets its own loss."""
    target: Sources = Field(default_factory=list)
    """What selection and influence scores aim at. Keep it apart from `valid`."""
    tokenizer: str | None = None
    """`bytes`, a hub name or a folder. Default: the model's, or `bytes` for fresh weights."""
    seq_len: int = Field(default=128, ge=2)
    """Tokens per sample. For conversations the default is the longest, up to the model's limit."""
    packing: bool = False
    """Fill each sample with several conversations, which do not attend to each other."""
    separate_documents: bool = False
    """Plain text: no token attends across the end of a document, or is predicted across it."""
    shift_cuts: bool = True
    """Plain text: cut it at new places in each epoch, unless scores or a subset name samples."""
    unmixed_batches: bool = False
    """Fill each batch from one source."""
    skip_broken: bool = False
    """Skip and count the records that cannot be read, instead of stopping at the first."""
    exclude: Path | None = None
    """A JSONL file of `{"file": ..., "line": ...}`: documents that no stage trains on."""
    mask_repeats: int | None = Field(default=None, ge=2)
    """Take no loss on this many or more copies in a row of 1 to 13 tokens. OLMo 2 takes 32."""
    cache: Path | None = None
    """Where tokenised data is kept. Default: `d3ds` in `$XDG_CACHE_HOME` or `~/.cache`."""

    _score_field: str | None = None

    @property
    def score_field(self) -> str | None:
        """The `order.score_field` beside this section. Readers take no weight from that field."""
        return self._score_field
