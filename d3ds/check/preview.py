"""`d3ds check`: what a config would do, worked out without a GPU."""

from collections.abc import Collection, Sequence
from itertools import groupby

import numpy as np

from d3ds.check.needs import Needs
from d3ds.check.overlap import valid_in_training
from d3ds.check.timing import relative_cost
from d3ds.config.deepspeed import lookup
from d3ds.config.run import RunConfig
from d3ds.console import counted, table
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.parts import SourceDataset, TextDataset
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.job.deepspeed_json import describe_data_ranks
from d3ds.job.defaults import describe_recorded
from d3ds.job.job import Job
from d3ds.job.layout import predicted_layout, predicted_work
from d3ds.job.rates import learning_rate, warmup_steps
from d3ds.job.resume import Resume
from d3ds.job.seq_len import document_lengths
from d3ds.job.stages import Stage
from d3ds.job.validation import validation_ids, validation_sources
from d3ds.loading.layout import Layout
from d3ds.run.retention import save_interval
from d3ds.watch.keeping import describe_watch

_EXAMPLE_CHARACTERS = 1500
_STEERED = "mix: those are the starting shares; steering will move them toward data.target"
_COLUMNS = ("documents", "tokens", "samples", "share", "epochs", "truncated", "dropped", "skipped")


def preview(
    config: RunConfig,
    ranks: int,
    amend: bool,
    gpu_gb: float | None,
    logged: Collection[str],
    gpu_tflops: float | None = None,
    arguments: Sequence[str] = ("CONFIG",),
) -> str:
    """`logged` collects the warnings that go to the log meanwhile, for the verdict to count.

    `arguments` name the config in the commands that it suggests.
    """
    job = Job(config, ranks)
    job.check()
    resume = Resume(job, amend)
    resume.check()
    needs = Needs(job, gpu_gb, gpu_tflops)
    parameters = list(job.skeleton.parameters())
    lines = [
        f"model: {job.architecture.model_type}, {sum(p.numel() for p in parameters):,} parameters, "
        f"{sum(p.numel() for p in parameters if p.requires_grad):,} trained, ZeRO-{job.zero_stage}",
        f"tokenizer: {job.tokenizer.name}, {job.tokenizer.vocab_size:,} tokens",
        f"output: {config.output}" + (" (already finished)" if resume.is_finished() else ""),
    ]
    if kept := describe_recorded(config):
        lines.append(kept)
    if resume.amendment is not None:
        lines.append(f"amendment: {resume.amendment.describe()}")
    if config.stage_order == "influence":
        lines.append("stages: shown as listed; influence will choose their order")
    for stage in job.listed:
        lines += ["", *_describe(job, stage)]
    lines += ["", *needs.describe(), *(f"not checked: {what}" for what in needs.unchecked())]
    overlaps, leaks = valid_in_training(job, arguments)
    lines += overlaps
    warnings = [*resume.warnings(), *needs.warnings, *leaks]
    lines += [f"warning: {warning}" for warning in warnings]
    count = len({*warnings, *logged})
    return "\n".join([*lines, "", _verdict(count, bool(job.cuts()), bool(needs.warnings))])


def _verdict(warnings: int, has_cuts: bool, may_not_fit: bool) -> str:
    if not warnings:
        return "No problems found."
    harms = ["data.seq_len cuts conversations short"] if has_cuts else []
    harms += ["the run may not fit"] if may_not_fit else []
    but = f", but {' and '.join(harms)}" if harms else ""
    return f"The config is valid{but}. Read the {counted(warnings, 'warning')} above."


def _describe(job: Job, stage: Stage) -> list[str]:
    train, schedule = stage.config.train, stage.schedule
    assert train.micro_batch_size is not None
    passes = train.batch_size // (train.micro_batch_size * job.data_ranks)
    windows = schedule.count_windows(stage.order, 0, stage.steps)
    share, cost = schedule.measured_share(train.batch_size), relative_cost(job, stage)
    ranks = counted(job.ranks, "rank")
    if train.context_parallel > 1:
        ranks = describe_data_ranks(job.data_ranks, train.context_parallel)
    method = f", probing {share:.0%} of the windows" if share < 1 else ""
    valid = ", ".join(
        f"{name} ({len(validation_ids(part, train.eval_samples)):,})"
        for name, part in validation_sources(job).values()
    )
    example = _first_drawn(stage)
    first_part, _ = stage.corpus.locate(example)
    return [
        *([f"stage {stage.name}"] if stage.name else []),
        f"batch: {counted(train.batch_size, 'sequence')} = {ranks} x "
        f"{train.micro_batch_size} per micro-batch x {counted(passes, 'accumulation step')}, "
        f"of up to {stage.config.data.seq_len} tokens",
        *_ramp(stage),
        *_context(stage),
        _layout(job, stage),
        f"steps: {stage.steps:,}, in {counted(windows, 'window')} of up to {schedule.window}; "
        f"{stage.tokens():,} tokens",
        _rates(job, stage),
        f"checkpoints: every {counted(save_interval(stage.steps, train.checkpoint_every), 'step')}",
        _sources(stage),
        *_branches(stage),
        *_excluded(job, stage),
        *([_STEERED] if stage.config.mix.steer else []),
        f"validation samples: {valid or 'none'}",
        f"schedule: {schedule.describe()}{method}; "
        f"expected cost {cost:.2f} times plain training, counting model passes",
        f"first plan: {_first_wait(stage, job.data_ranks)}",
        *([_watched(job, stage)] if schedule.watches else []),
        f"example from {first_part.name}, with the trained tokens in [[ ]]:",
        _example(stage.corpus[example], job.tokenizer),
    ]


def _ramp(stage: Stage) -> list[str]:
    *ramp, (end, _) = stage.order.segments.batch_sizes
    if not ramp:
        return []
    first = ramp[0][1]
    return [
        f"ramp: from {counted(first, 'sequence')}, in {counted(len(ramp), 'increase')}; "
        f"the full batch from step {end + 1:,} on"
    ]


def _context(stage: Stage) -> list[str]:
    *ramp, (end, _) = stage.order.segments.pieces
    if not ramp:
        return []
    lengths = ", ".join(f"{stage.config.data.seq_len // pieces:,}" for _, pieces in ramp)
    return [f"context: rows of {lengths} tokens; the full length from step {end + 1:,} on"]


def _rates(job: Job, stage: Stage) -> str:
    train = stage.config.train
    if scheduler := lookup(job.deepspeed, "scheduler.type"):
        settings = job.deepspeed_settings("fp32", on_gpu=False)
        steps = lookup(settings, "scheduler.params.warmup_num_steps")
        length = "" if steps is None else f"{counted(steps, 'step')}, "
        return f"warm-up: {length}by the {scheduler} of {job.config.deepspeed}"
    steps = warmup_steps(train, stage.steps)
    text = f"warm-up: {counted(steps, 'step')}, to a learning rate of {train.lr:g}"
    if steps >= stage.steps:
        return f"{text}; training ends before that"
    last = learning_rate(train, stage.steps, stage.steps)
    return f"{text}; then {train.lr_schedule}" + (f", to {last:g}" if last != train.lr else "")


def _layout(job: Job, stage: Stage) -> str:
    layout, reason = predicted_layout(job, stage)
    ratios = predicted_work(job, stage, layout).ratios()
    described = "padding {padding:.2f}, waiting {waiting:.2f}"
    unshared = " with no shared prefixes" if layout.mode == "unpadded" else ""
    text = f"layout: {layout.mode}" + (f"{unshared}, since {reason}" if reason else "")
    if layout.micro_batch_tokens:
        text += f", in passes of up to {layout.micro_batch_tokens:,} positions"
    text += f"; expected {described.format(**ratios)} times the least"
    if layout.mode != "fixed":
        fixed = predicted_work(job, stage, Layout("fixed", layout.width)).ratios()
        text += f" (fixed: {described.format(**fixed)})"
    if "computed" in ratios:
        text += f"; shared prefixes save at least {1 - ratios['computed']:.0%} of the tokens"
    return text


def _watched(job: Job, stage: Stage) -> str:
    sizes = stage.steps, stage.config.train.batch_size, len(stage.corpus.parts)
    return describe_watch(job.skeleton, stage.config.schedule, *sizes)


def _first_drawn(stage: Stage) -> int:
    pairs = zip(stage.order.first_ids, stage.order.sources, strict=False)
    first_id, source = next(pair for pair in pairs if pair[1].is_listed and pair[1].drawable)
    if source.subset is not None:
        return int(first_id + source.drawable_samples()[0])
    return int(first_id + np.setdiff1d(np.arange(len(source.excluded) + 1), source.excluded)[0])


def _first_wait(stage: Stage, ranks: int) -> str:
    """Describe what comes before the first step: passes through the model, and reading tokens."""
    order, schedule, size = stage.order, stage.schedule, stage.order.segments.at(0).batch_size
    steps = order.first_window(min(schedule.length_at(0), stage.steps))
    work = []
    if schedule.is_measured(0, size) and (passes := steps * schedule.passes(size, ranks, steps)):
        work.append(f"probes that take as long as {passes:,.1f} plain steps")
    if schedule.reads_tokens:
        sources = stage.history[-1].sources
        mean = sum(source.tokens for source in sources) / sum(source.samples for source in sources)
        samples = steps * size * schedule.oversample * schedule.pool
        work.append(f"planning on {samples * mean:,.0f} tokens")
    if not work:
        return "no wait"
    return f"for {counted(steps, 'step')}; training waits for {' and '.join(work)}"


def _branches(stage: Stage) -> list[str]:
    if not (branched := sum(part.stats.branched for part in stage.corpus.parts)):
        return []
    return [
        f"branches: in {counted(branched, 'conversation')}, the chat template rewrites earlier "
        "answers; each is trained after its own history, which the tokens above include"
    ]


def _excluded(job: Job, stage: Stage) -> list[str]:
    if stage.config.data.exclude is None and not stage.history[-1].masks.excluded:
        return []
    documents = sum(map(job.data.exclusions.documents, stage.corpus.parts))
    spans = [span for own in stage.history[-1].masks.excluded.values() for span in own]
    blank = sum(len(source.excluded) for source in stage.order.sources)
    return [
        f"excluded: {counted(documents, 'document')}, with "
        f"{counted(sum(stop - start for _, start, stop in spans), 'token')}; "
        f"that empties {counted(blank, 'sample')}, which no batch holds"
    ]


def _sources(stage: Stage) -> str:
    draws, rows = stage.draws().tolist(), []
    total = sum(draws)
    for part, source, drawn in zip(stage.corpus.parts, stage.order.sources, draws, strict=True):
        stats, size = part.stats, source.drawable if part.extents else 0
        counts = stats.documents, stats.tokens
        if source.subset is not None:
            counts = _kept_counts(part, source.subset)
        rows.append(
            [
                part.name,
                *(f"{count:,}" for count in (*counts, size)),
                f"{drawn / total:.1%}",
                f"{drawn / (size or len(part)):.2f}",
                *(f"{count:,}" for count in (stats.truncated, stats.dropped, stats.skipped)),
            ]
        )
    return table(["source", *_COLUMNS], rows)


def _kept_counts(part: SourceDataset, is_kept: np.ndarray) -> tuple[int, int]:
    """Count the documents that have a token in the kept samples, and those samples' tokens."""
    places = np.flatnonzero(is_kept)
    if isinstance(part, TextDataset):
        seq_len = len(part[0].input_ids)
        ends = np.cumsum(document_lengths(part.extents), dtype=np.int64)
        starts = np.append(0, ends[:-1])
        before_start = np.searchsorted(places, starts // seq_len)
        up_to_end = np.searchsorted(places, (ends - 1) // seq_len, side="right")
        return int((up_to_end > before_start).sum()), len(places) * seq_len
    assert isinstance(part, ChatDataset)
    tokens = [own for place in places.tolist() for *_, own in part.conversations_in(place)]
    return len(tokens), sum(tokens)


def _example(sample: Sample, tokenizer: Tokenizer) -> str:
    is_trained = [False, *(sample.labels[1:] != IGNORED)]
    text = ""
    for trained, run in groupby(zip(is_trained, sample.input_ids, strict=True), lambda p: p[0]):
        piece = tokenizer.decode([token for _, token in run])
        text += f"[[{piece}]]" if trained else piece
    half = _EXAMPLE_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
