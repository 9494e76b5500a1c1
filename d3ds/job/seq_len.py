"""The length of a sample where a config names none, and what a length cuts off."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from d3ds.config.data import DataConfig
from d3ds.config.run import RunConfig, StageConfig
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.corpus import open_extents
from d3ds.data.samples.parts import Extent, SourceDataset
from d3ds.data.tokens.forks import longest_branches
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.job.deepspeed_json import fixes_micro_batch

_MOST_CUT = 0.01
_TOKENS_IN_A_PASS = 4096


def has_seq_len(phase: StageConfig) -> bool:
    return "seq_len" in phase.data.model_fields_set


def with_seq_len(config: RunConfig, tokenizer: Tokenizer, positions: int | None) -> RunConfig:
    """Give each stage without one the longest conversation, up to the model's `positions`.

    Stages with conversations share one length, since samples of another length overlap the trained
    ones. A stage of plain text gets the schema's default.
    """
    for_text, needed = DataConfig.model_fields["seq_len"].default, {}
    for phase in (phase for phase in config.phases if not has_seq_len(phase)):
        extents = _extents_read_by(phase, config, tokenizer)
        if chats := [extent for extent in extents if extent.file.mask is not None]:
            lengths = document_lengths(chats)
            _refuse_many_cuts(lengths, positions, config, phase.name)
            has_text = len(chats) < len(extents)
            needed[phase.name] = max(int(lengths.max()), for_text if has_text else 2)
    phases = []
    for phase in config.phases:
        length = max(needed.values()) if phase.name in needed else for_text
        data = phase.data.model_copy(update={"seq_len": min(length, positions or length)})
        phases.append(phase if has_seq_len(phase) else phase.model_copy(update={"data": data}))
    return config.with_phases(phases)


def with_bounded_passes(
    config: RunConfig,
    written: RunConfig,
    in_json: Any,
    sources_of: Callable[[DataConfig], list[SourceDataset]],
) -> RunConfig:
    """Bound a pass by tokens where neither its samples' length nor their number was `written`.

    Else a few long conversations could put 8 times the model's context into one pass. Branches
    are bounded at any length, since more of them then fit in a pass and share their history.
    """
    if fixes_micro_batch(in_json):
        return config
    phases = []
    has_branches = any(part.has_branches for p in config.phases for part in sources_of(p.data))
    for phase, given in zip(config.phases, written.phases, strict=True):
        train, bound = phase.train, max(phase.data.seq_len, _TOKENS_IN_A_PASS)
        is_chosen = given.train.micro_batch_size or train.micro_batch_tokens
        is_large = (train.micro_batch_size or 1) * phase.data.seq_len > bound
        needs_bound = has_branches or (is_large and not has_seq_len(given))
        if needs_bound and not is_chosen and train.layout != "fixed":
            train = train.model_copy(update={"micro_batch_tokens": bound})
        phases.append(phase.model_copy(update={"train": train}))
    return config.with_phases(phases)


def describe_cuts(parts: Iterable[SourceDataset], key: str) -> list[str]:
    """A line for each source under the config's `key` that `seq_len` takes tokens from."""
    lines = []
    for part in parts:
        if not isinstance(part, ChatDataset) or not (part.stats.truncated or part.stats.dropped):
            continue
        lengths, cut = document_lengths(part.extents), part.stats.truncated
        if too_long := int((lengths > part.seq_len).sum()):  # one with no answer is dropped too
            lines.append(
                f"data.seq_len = {part.seq_len} is too short for '{part.name}' in {key}: of its "
                f"{len(lengths):,} conversations, {cut:,} lose their end and {too_long - cut:,} "
                f"are left out. The longest has {lengths.max():,} tokens"
            )
    return lines


def _extents_read_by(phase: StageConfig, config: RunConfig, tokenizer: Tokenizer) -> list[Extent]:
    """Of its own sources, and of those that it may replay."""

    def extents(stage: StageConfig, key: str, held_out: Iterable[Extent] = ()) -> list[Extent]:
        entries = open_extents(getattr(stage.data, key), stage.data, tokenizer, held_out)
        return [extent for entry in entries for _, extent in entry]

    stages = [phase]
    if phase.replay or phase.blend_steps:
        place = [stage.name for stage in config.stages].index(phase.name)
        stages = config.stages if config.stage_order == "influence" else config.stages[: place + 1]
    held = {s.name: extents(s, "valid") + extents(s, "target") for s in config.phases}
    of_all = [extent for own in held.values() for extent in own]
    return held[phase.name] + [s for stage in stages for s in extents(stage, "train", of_all)]


def document_lengths(extents: list[Extent]) -> np.ndarray:
    """Return the tokens of each document, or of its longest branch, uncut."""
    return np.concatenate(
        [longest_branches(f.index, d.first_document, d.documents) for f, d, *_ in extents]
    )


def _refuse_many_cuts(
    lengths: np.ndarray, positions: int | None, config: RunConfig, stage: str
) -> None:
    cut = 0 if positions is None else int((lengths > positions).sum())
    if cut <= _MOST_CUT * len(lengths):
        return
    where = f"stage '{stage}': " if stage else ""
    whole = (
        "choose a model with a longer context"
        if config.model.name or config.model.checkpoint
        else f"set it to {lengths.max()}, and raise any limit of positions in model.settings"
    )
    raise D3dsError(
        f"{where}data.seq_len: {cut:,} of {len(lengths):,} conversations are longer than the "
        f"model's {positions} positions, and the longest has {lengths.max()} tokens. To train on "
        f"them cut short, set data.seq_len to {positions}. To keep them whole, {whole}."
    )
