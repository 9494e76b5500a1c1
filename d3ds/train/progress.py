"""A progress bar on a terminal, plain lines anywhere else, and figures for DeepSpeed's loggers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from d3ds.backends.ranks import rank
from d3ds.console import log
from d3ds.job.stages import Stage


@contextmanager
def stage_progress(stage: Stage, done: int) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    """Yields a function that takes the stage's step and that step's metrics."""
    has_bar = rank() == 0 and sys.stderr.isatty()
    label = f"{stage.name}: step" if stage.name else "step"
    bar = Progress(
        TextColumn(label),
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        speed_estimate_period=3600,  # long enough to take in the pause for each window's probe
        disable=not has_bar,
    )
    task = bar.add_task("", total=stage.steps, completed=done)

    def show(step: int, metrics: dict[str, Any]) -> None:
        figures = f"loss {metrics['loss']:.4f}  lr {metrics['lr']:.2e}"
        figures += f"  batch {metrics['batch_size']}" if "batch_size" in metrics else ""
        if "tokens_per_second_per_gpu" in metrics:
            figures += f"  {metrics['tokens_per_second_per_gpu']:,.0f} tokens/s a rank"
        figures += f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
        bar.update(task, completed=step, description=figures)
        if not has_bar and (step % stage.config.train.log_every == 0 or step == stage.steps):
            log.info("%s %d/%d  %s", label, step, stage.steps, figures)
        if metrics.get("skipped") in ("loss", "grad_norm"):
            name = metrics["skipped"]
            log.warning("step %d is skipped: its %s is %.4g", metrics["step"], name, metrics[name])
        log_validation(f"{label} {step}", metrics)

    with bar:
        yield show


def log_validation(when: str, metrics: dict[str, Any]) -> None:
    if "valid" in metrics:
        sources = ", ".join(f"{n} {v['loss']:.3f}" for n, v in metrics["valid"].items())
        log.info("%s  valid loss %.4f (%s)", when, metrics["valid_loss"], sources)


def monitored(metrics: dict[str, Any], tokens_per_second: float) -> dict[str, float]:
    """Return the figures for DeepSpeed's loggers, whose own `train_loss` covers only rank 0."""
    figures = {"Train/loss": metrics["loss"], "Train/tokens_per_second": tokens_per_second}
    optional = ("grad_norm", "tokens_per_second_per_gpu", "mfu")
    figures |= {f"Train/{name}": metrics[name] for name in optional if name in metrics}
    figures |= {f"Train/loss/{name}": loss for name, loss in metrics.get("train", {}).items()}
    figures |= {f"Valid/loss/{name}": v["loss"] for name, v in metrics.get("valid", {}).items()}
    return figures | ({"Valid/loss": metrics["valid_loss"]} if "valid" in metrics else {})
