"""The `data:` section."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from d3ds.config.section import Section


class SourceConfig(Section):
    path: str
    """A file, folder, glob or token-file prefix."""
    name: str | None = None
    """What metrics call it. Default: each file's name up to its first dot."""
    weight: PositiveFloat | None = None
    """Its share of the samples, relative to the other weights. Give every source one, or none."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | Path) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Sources = Annotated[list[SourceConfig], BeforeValidator(_as_list)]


class DataConfig(Section):
    train: Sources = Field(min_length=1)
    """The sources to train on: paths, or `{path, name, weight}`."""
    valid: Sources = []
    """The sources to validate on. Each gets its own loss."""
    tokenizer: str | None = None
    """`bytes`, a hub name or a folder. Default: the model's, or `bytes` for fresh weights."""
    seq_len: int = Field(128, ge=2)
    """Tokens per sample."""
    cache: Path | None = None
    """Where tokenised data is kept. Default: `d3ds` in `$XDG_CACHE_HOME` or `~/.cache`."""
