"""`d3ds export`: an order as files that any trainer can follow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from d3ds.config.loading import load_config
from d3ds.data.corpus import Corpus
from d3ds.data.samples import IGNORED, Sample
from d3ds.data.tokens.token_file import SUFFIXES, member
from d3ds.data.tokens.token_writer import Encoded, TokenWriter, writing_tokens
from d3ds.errors import D3dsError
from d3ds.files import partial_name, publish, sync, writing_to
from d3ds.store.reader import Store, open_stages
from d3ds.store.writer import check_identity

if TYPE_CHECKING:
    from d3ds.train.job import Job
    from d3ds.train.stages import Stage

_STEPS_PER_WRITE = 64


@dataclass(frozen=True)
class _Order:
    """Of one stage."""

    steps: int
    batch_size: int
    batches: Callable[[], Iterator[np.ndarray]]
    corpus: Corpus | None


def export(
    source: Path,
    overrides: tuple[str, ...],
    stage: str | None,
    index: Path | None,
    tokens: Path | None,
) -> dict[str, int]:
    """`source` is a run or a store, whose trained steps count; or a config, which is planned."""
    for path in [*([index] if index else []), *(member(tokens, s) for s in SUFFIXES if tokens)]:
        if path.exists():  # it might be the very data that is being read
            raise D3dsError(f"{path} exists. Remove it, or choose another name.")
    job = None
    if source.is_file() or tokens is not None:
        job = _open_job(source, overrides)
    orders = _planned(job) if job and source.is_file() else _trained(source, job)
    if stage is not None and stage not in orders:
        raise D3dsError(f"--stage {stage}: {source} has {', '.join(orders) or 'no stages'}")
    chosen = list(orders.values()) if stage is None else [orders[stage]]
    if index is not None and len(chosen) > 1:
        raise D3dsError(f"each stage has sample ids of its own; give --stage: {', '.join(orders)}")
    if not any(order.steps for order in chosen):
        raise D3dsError(f"{source} has not trained a step yet")
    _write(chosen, job, index, tokens)
    return {
        "steps": sum(order.steps for order in chosen),
        "samples": sum(order.steps * order.batch_size for order in chosen),
    }


def _open_job(source: Path, overrides: tuple[str, ...]) -> "Job":
    from d3ds.train.job import Job
    from d3ds.train.rules import rules_of

    config = source if source.is_file() else source / "config.yaml"
    if not config.is_file():
        raise D3dsError(
            f"--tokens needs a config or a run of `d3ds train`, and {source} is neither"
        )
    loaded = load_config(config, overrides)
    if source.is_file():
        return Job(loaded, ranks=1)
    return Job(loaded.without_own_policies(), ranks=1, rules=rules_of(source))


def _trained(path: Path, job: "Job | None") -> dict[str, _Order]:
    stores: dict[str, Store] = open_stages(path)
    corpora = {stage.name: stage.corpus for stage in job.plan(list(stores))} if job else {}
    for name, corpus in corpora.items():
        current = {"samples": len(corpus), "data": corpus.fingerprint}
        check_identity(f"cannot export the tokens of {path}", stores[name].identity, current)
    orders = {}
    for name, store in stores.items():
        steps, size = store.progress()["trained_steps"], store.identity["batch_size"]
        orders[name] = _Order(steps, size, partial(store.batches, 0, steps), corpora.get(name))
    return orders


def _planned(job: "Job") -> dict[str, _Order]:
    names = job.fixed_order()
    if names is None:
        raise D3dsError("stage_order: 'influence' needs the model. Train, and export the run.")
    job.check()
    orders = {}
    for stage in job.plan(names):
        if stage.schedule.measurements or stage.schedule.follows:
            raise D3dsError(
                f"schedule.policy: {stage.schedule.describe()} cannot be planned without a run. "
                "Train, and export that; or choose a policy that needs no model."
            )
        size = stage.config.train.batch_size
        orders[stage.name] = _Order(stage.steps, size, partial(_plan, job, stage), stage.corpus)
    return orders


def _plan(job: "Job", stage: "Stage") -> Iterator[np.ndarray]:
    """By the planner of training, so that the order is the one that `d3ds train` would take."""
    from d3ds.plan.planner import Planner
    from d3ds.plan.tokens import TokenReader

    train, schedule = stage.config.train, stage.schedule
    identity = {"batch_size": train.batch_size, "seed": train.seed}
    tokens = TokenReader(stage.corpus, None)
    tokens.check()
    planner = Planner(stage.order, schedule, identity, tokens=tokens)
    for batches in planner.windows(stage.steps, schedule.settings.step_size or train.lr):
        yield from batches


def _write(
    orders: list[_Order], job: "Job | None", index: Path | None, tokens: Path | None
) -> None:
    parts = [part for order in orders if order.corpus for part in order.corpus.parts]
    is_masked = any(segment.file.mask is not None for part in parts for segment in part.segments)
    with (
        _writing_index(index, orders[0]) if index else nullcontext() as add_ids,
        writing_tokens(tokens, job.tokenizer) if tokens and job else nullcontext() as writer,
    ):
        for order in orders:
            batches = order.batches()
            while rows := list(islice(batches, _STEPS_PER_WRITE)):
                ids = np.concatenate(rows)
                if add_ids:
                    add_ids(ids)
                if writer and order.corpus:
                    _add_samples(writer, [order.corpus[i] for i in ids.tolist()], is_masked)
        if writer and job:
            writer.finish(dropped=0, skipped=0, rules=job.rules)


def _add_samples(writer: TokenWriter, samples: list[Sample], is_masked: bool) -> None:
    """A document is a sample, or one conversation of a packed sample."""
    ids: list[np.ndarray] = []
    masks: list[np.ndarray] = []
    for sample in samples:
        cuts: Any = [] if sample.position_ids is None else np.flatnonzero(sample.position_ids == 0)
        ids += np.split(sample.input_ids, cuts[1:])
        masks += np.split((sample.labels != IGNORED).astype(np.uint8), cuts[1:])
    writer.add(Encoded([None] * len(ids), ids, masks if is_masked else None))


@contextmanager
def _writing_index(path: Path, order: _Order) -> Iterator[Callable[[np.ndarray], object]]:
    draft = partial_name(path)
    try:
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                if path.suffix == ".npy":
                    shape = (order.steps, order.batch_size)
                    header = {"descr": "<i8", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    yield lambda ids: file.write(ids.astype("<i8").tobytes())
                else:
                    yield lambda ids: file.write("".join(f"{i}\n" for i in ids.tolist()).encode())
            sync(draft)
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
