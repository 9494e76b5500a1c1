"""A config on its way into training: loaded, with a warning for each setting that does nothing."""

from collections.abc import Sequence
from pathlib import Path

from d3ds.config.loading import load_to_train
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.job.unused import unused_keys


def load_and_warn(path: Path, overrides: Sequence[str]) -> RunConfig:
    config = load_to_train(path, overrides)
    warn_about(config)
    return config


def warn_about(*configs: RunConfig) -> None:
    """Warn once of each unused key. A key counts as used if any of `configs` uses it."""
    for warning in unused_keys(*configs):
        log.warning("%s", warning)
