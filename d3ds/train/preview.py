"""`d3ds check`: what a config would do, worked out without a GPU."""

import math
from itertools import groupby

from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import counted, table
from d3ds.data.corpus import Part
from d3ds.data.order import count_windows
from d3ds.data.samples import IGNORED
from d3ds.data.tokenizer import Tokenizer
from d3ds.policies import needs_of
from d3ds.scheduler.cost import probe_passes, probed_share, sketches_per_window
from d3ds.store.log import LINE_BYTES
from d3ds.train.folder import RunFolder
from d3ds.train.job import Job
from d3ds.train.stages import Stage

_EXAMPLE_CHARACTERS = 1500
_COLUMNS = ("documents", "tokens", "samples", "share", "epochs", "truncated", "dropped", "skipped")


def preview(config: RunConfig, ranks: int) -> str:
    job = Job(config, ranks)
    job.check()
    folder = RunFolder(job)
    folder.check()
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
    lines += [f"warning: {warning}" for warning in job.warnings()]
    return "\n".join([*lines, "", "No problems found."])


def _describe(job: Job, stage: Stage) -> list[str]:
    train, schedule = stage.config.train, stage.config.schedule
    assert train.micro_batch_size is not None
    passes = train.batch_size // (train.micro_batch_size * job.ranks)
    windows = count_windows(
        0, stage.steps, schedule.window, stage.drawing.batch_size, stage.source.epoch
    )
    share = probed_share(schedule, train.batch_size)
    cost = 1 + share * probe_passes(schedule, train.batch_size, job.ranks)
    method = f", {schedule.estimator}, {schedule.solver}" * ("d3" in schedule.policies)
    method += f", probing {share:.0%} of the windows" * (share < 1)
    valid = ", ".join(f"{part.name} ({len(part):,})" for part in job.valid[stage.name])
    return [
        *([f"stage {stage.name}"] if stage.name else []),
        f"batch: {counted(train.batch_size, 'sequence')} = {counted(job.ranks, 'rank')} x "
        f"{train.micro_batch_size} per micro-batch x {counted(passes, 'accumulation step')}, "
        f"of up to {stage.config.data.seq_len} tokens",
        f"steps: {stage.steps:,}, in {counted(windows, 'window')} of up to {schedule.window}",
        _sources(stage),
        f"validation samples: {valid or 'none'}",
        f"schedule: {' then '.join(schedule.policies)}{method}; "
        f"expected cost {cost:.2f} times plain training, counting model passes",
        f"store: at most {_store_bytes(schedule, train.batch_size, windows) / 1e6:,.1f} MB",
        f"example from {stage.corpus.parts[0].name}, with the trained tokens in [[ ]]:",
        _example(stage.corpus.parts[0], job.tokenizer),
    ]


def _sources(stage: Stage) -> str:
    draws = stage.draws()
    rows = [
        [
            part.name,
            *(f"{count:,}" for count in (part.stats.documents, part.stats.tokens, len(part))),
            f"{drawn / sum(draws):.1%}",
            f"{drawn / max(size, 1):.2f}",
            *(f"{n:,}" for n in (part.stats.truncated, part.stats.dropped, part.stats.skipped)),
        ]
        for part, drawn, size in zip(stage.corpus.parts, draws, stage.sizes(), strict=True)
    ]
    return table(["source", *_COLUMNS], rows)


def _store_bytes(schedule: ScheduleConfig, batch_size: int, windows: int) -> int:
    """Before compression, which does little for floats."""
    length, dim = schedule.window, schedule.sketch_dim
    kept_for_good = LINE_BYTES + 8 * length * (batch_size + 1)
    kept_for_good += 20 * length * batch_size * schedule.oversample * (schedule.drawn_per_kept > 1)
    kept_for_good += 8 * length * batch_size * ("balance" in schedule.policies)
    kept_for_good += 8 * (length**2 + dim) * ("gradient" in needs_of(schedule))
    with_sketches = min(windows, schedule.keep_sketches or windows)
    sketches = 4 * dim * sketches_per_window(schedule, batch_size)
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
