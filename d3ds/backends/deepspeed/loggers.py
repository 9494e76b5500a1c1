"""Writes to DeepSpeed's monitor: TensorBoard, Weights & Biases, CSV and Comet."""

import re
import zlib
from collections.abc import Mapping
from typing import Any

from d3ds.console import one_line

# The CSV logger heads a column with what follows the last slash. Spreadsheets also split at `;`.
_FORMULA_START = re.compile(r"""((?:^|[/;,])[\s"]*)([=+\-@])""")
_LONGEST_NAME = 251  # bytes: with `.csv`, the most that a file's name can have


def write_figures(engine: Any, figures: Mapping[str, float]) -> None:
    """Log figures at the engine's sample count, as its own are. Only rank 0 writes."""
    if engine.monitor.enabled:
        at = engine.global_samples
        events = [(_safe(name), float(value), at) for name, value in figures.items()]
        engine.monitor.write_events(events)


def _safe(name: str) -> str:
    """Make a name safe as a file name and a CSV cell, since it may contain a source's name."""
    name = _FORMULA_START.sub(r"\1_\2", one_line(name))
    encoded = name.encode()
    if len(encoded) <= _LONGEST_NAME:
        return name
    return f"{encoded[:200].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def close_loggers(engine: Any) -> None:
    """Flush the loggers. The engine leaves that to the interpreter's exit, which ranks skip."""
    if engine.monitor.tb_monitor is not None:
        engine.monitor.tb_monitor.summary_writer.close()
    if engine.monitor.wandb_monitor is not None:
        import wandb

        wandb.finish()
