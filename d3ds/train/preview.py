"""`d3ds check`: what a config would do, worked out without a GPU."""

import copy
import io
import math
from itertools import groupby

from rich.console import Console
from rich.table import Table

from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.corpus import Part
from d3ds.data.order import count_windows
from d3ds.data.samples import IGNORED
from d3ds.data.tokenizer import Tokenizer
from d3ds.policies import POLICIES
from d3ds.scheduler.measure import probe_passes, sketches_per_window
from d3ds.store.log import LINE_BYTES
from d3ds.train.folder import RunFolder
from d3ds.train.job import Job
from d3ds.train.model import build_model, check_packing
from d3ds.train.stages import Stage

_EXAMPLE_CHARACTERS = 1500
_COLUMNS = ("documents", "tokens", "samples", "share", "epochs", "truncated", "dropped", "skipped")


def preview(config: RunConfig, ranks: int) -> str:
    job = Job(config, ranks)
    job.check()
    folder = RunFolder(job)
    folder.check()
    if any(phase.data.packing for phase in job.phases.values()):
        _check_packing_on_one_layer(job)
    parameters = list(job.skeleton.parameters())
    lines = [
        f"model: {job.architecture.model_type}, {sum(p.numel() for p in parameters):,} parameters, "
        f"{sum(p.numel() for p in parameters if p.requires_grad):,} trained, ZeRO-{job.zero_stage}",
        f"tokenizer: {job.tokenizer.name}, {job.tokenizer.vocab_size:,} tokens",
        f"output: {folder.path}" + " (already finished)" * folder.is_finished(),
    ]
    if config.stage_order == "influence":
        lines.append("stages: shown as listed; influence will choose their order")
    for stage in job.listed:
        lines += ["", *_describe(job, stage)]
    return "\n".join([*lines, "", "No problems found."])


def _check_packing_on_one_layer(job: Job) -> None:
    architecture = copy.deepcopy(job.architecture)
    architecture.num_hidden_layers = 1
    if getattr(architecture, "layer_types", None):
        architecture.layer_types = architecture.layer_types[:1]
    fresh = job.config.model.model_copy(update={"name": None, "freeze": [], "lora": None})
    check_packing(build_model(fresh, architecture))


def _describe(job: Job, stage: Stage) -> list[str]:
    train, schedule = stage.config.train, stage.config.schedule
    assert train.micro_batch_size is not None
    passes = train.batch_size // (train.micro_batch_size * job.ranks)
    windows = count_windows(0, stage.steps, schedule.window, train.batch_size, stage.source.epoch)
    needs = POLICIES[schedule.policy].needs(schedule)
    cost = 1 + probe_passes(needs, schedule, train.batch_size, job.ranks)
    method = f", {schedule.estimator}, {schedule.solver}" * (schedule.policy == "d3")
    valid = ", ".join(f"{part.name} ({len(part):,})" for part in job.valid[stage.name])
    return [
        *([f"stage {stage.name}"] if stage.name else []),
        f"batch: {train.batch_size} sequences = {job.ranks} ranks x {train.micro_batch_size} per "
        f"micro-batch x {passes} accumulation steps, of up to {stage.config.data.seq_len} tokens",
        f"steps: {stage.steps:,}, in {windows:,} windows of up to {schedule.window}",
        _sources(stage),
        f"validation samples: {valid or 'none'}",
        f"schedule: {schedule.policy}{method}; expected cost {cost:.2f} times plain training, "
        "counting model passes",
        f"store: at most {_store_bytes(schedule, train.batch_size, windows) / 1e6:,.1f} MB",
        f"example from {stage.corpus.parts[0].name}, with the trained tokens in [[ ]]:",
        _example(stage.corpus.parts[0], job.tokenizer),
    ]


def _sources(stage: Stage) -> str:
    table = Table("source", box=None, pad_edge=False)
    for title in _COLUMNS:
        table.add_column(title, justify="right")
    draws = stage.draws()
    for part, drawn in zip(stage.corpus.parts, draws, strict=True):
        stats = part.stats
        table.add_row(
            part.name,
            *(f"{count:,}" for count in (stats.documents, stats.tokens, len(part))),
            f"{drawn / sum(draws):.1%}",
            f"{drawn / len(part):.2f}",
            *(f"{count:,}" for count in (stats.truncated, stats.dropped, stats.skipped)),
        )
    text = io.StringIO()
    Console(file=text, width=200, markup=False, emoji=False, color_system=None).print(table)
    return text.getvalue().rstrip()


def _store_bytes(schedule: ScheduleConfig, batch_size: int, windows: int) -> int:
    """Before compression, which does little for floats."""
    needs = POLICIES[schedule.policy].needs(schedule)
    length, dim = schedule.window, schedule.sketch_dim
    kept_for_good = LINE_BYTES + 8 * length * (batch_size + 1)
    kept_for_good += 8 * (length**2 + dim) if needs else 0
    with_sketches = min(windows, schedule.keep_sketches or windows)
    sketches = 4 * dim * sketches_per_window(needs, schedule)
    return math.ceil(windows * kept_for_good + with_sketches * sketches)


def _example(part: Part, tokenizer: Tokenizer) -> str:
    sample = part[0]
    is_trained = [False, *(sample.labels[1:] != IGNORED)]
    text = ""
    for trained, run in groupby(zip(is_trained, sample.input_ids, strict=True), lambda p: p[0]):
        piece = tokenizer.decode([token for _, token in run])
        text += f"[[{piece}]]" if trained else piece
    half = _EXAMPLE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
