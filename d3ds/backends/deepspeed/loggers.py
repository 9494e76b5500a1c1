"""DeepSpeed's monitor: TensorBoard, Weights & Biases, CSV and Comet, as its JSON sets them up."""

from collections.abc import Mapping
from typing import Any


def write_figures(engine: Any, figures: Mapping[str, float]) -> None:
    """Against the count of samples, as the engine's own. Only rank 0 writes."""
    if engine.monitor.enabled:
        at = engine.global_samples
        engine.monitor.write_events([(name, float(v), at) for name, v in figures.items()])


def close_loggers(engine: Any) -> None:
    """The engine leaves this to the interpreter's exit, which a rank does not wait for."""
    if engine.monitor.tb_monitor is not None:
        engine.monitor.tb_monitor.summary_writer.close()
    if engine.monitor.wandb_monitor is not None:
        import wandb

        wandb.finish()
