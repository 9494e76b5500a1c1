"""`d3ds export`: an order as files that any trainer can follow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from d3ds.config.loading import load_config
from d3ds.data.prefix import SUFFIXES, member
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.masking import MaskedCorpus, masked
from d3ds.data.samples.prefetch import read_samples
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.data.tokens.token_writer import Encoded, TokenWriter, writing_tokens
from d3ds.errors import D3dsError
from d3ds.files import partial_name, publish, sync, writing_to
from d3ds.incident.samples import check_unedited
from d3ds.rows import pieces_in, samples_of
from d3ds.run.settings import open_sources, read_settings, require_files
from d3ds.store.identity import check_identity
from d3ds.store.reader import open_stages

if TYPE_CHECKING:
    from d3ds.job.job import Job

_STEPS_PER_WRITE = 64


@dataclass(frozen=True)
class _Stretch:
    """The steps of a stage from one amendment or batch size to the next."""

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
    chosen = [order for name, own in orders.items() if stage in (None, name) for order in own]
    if index is not None and stage is None and len(orders) > 1:
        raise D3dsError(f"each stage has sample ids of its own; give --stage: {', '.join(orders)}")
    if not any(order.steps for order in chosen):
        raise D3dsError(f"{source} has not trained a step yet")
    _write(chosen, job, index, tokens)
    return {
        "steps": sum(order.steps for order in chosen),
        "samples": sum(order.steps * order.batch_size for order in chosen),
    }


def _open_job(source: Path, overrides: tuple[str, ...]) -> "Job":
    from d3ds.job.job import Job

    config = source if source.is_file() else source / "config.yaml"
    if not config.is_file():
        raise D3dsError(
            f"--tokens needs a config or a run of `d3ds train`, and {source} is neither"
        )
    loaded = load_config(config, overrides)
    ranks = loaded.train.context_parallel  # the fewest that can train it
    if source.is_file():
        if any(len(history) > 1 for history in read_settings(loaded.output).values()):
            raise D3dsError(f"{loaded.output} has been amended; export that run, not its config")
        return Job(loaded, ranks)
    return Job(loaded.for_reading().model_copy(update={"output": source}), ranks)


def _trained(path: Path, job: "Job | None") -> dict[str, list[_Stretch]]:
    stores, histories = open_stages(path), read_settings(path)
    refusal = f"cannot export the tokens of {path}"
    corpora = {stage.name: stage.corpus for stage in job.plan(list(stores))} if job else {}
    stretches = {}
    for name, store in stores.items():
        trained, since = store.progress()["trained_steps"], {0: corpora.get(name)}
        if job and name in histories:
            parts = open_sources(histories[name], job.data.train, corpora[name].parts)
            require_files(parts, refusal)
            eos = job.tokenizer.eos_id
            since = {each.first_step: masked(parts, each.masks, eos) for each in histories[name]}
        if (corpus := since[max(since)]) is not None:
            current = {"samples": len(corpus), "data": corpus.fingerprint}
            check_identity(refusal, store.identity, current)
            check_unedited(store.root, corpus.parts)
        starts = sorted(step for step in {*since, *dict(store.batch_sizes())} if step < trained)
        stretches[name] = [
            _without(
                store.skipped(),
                range(start, stop),
                int(store.batch_size_at(start)),
                store.rows,
                since[max(step for step in since if step <= start)],
            )
            for start, stop in pairwise([*starts, trained])
        ]
    return stretches


def _without(
    skipped: set[int],
    steps: range,
    batch_size: int,
    batches: Callable[[int, int], Iterator[np.ndarray]],
    corpus: Corpus | None,
) -> _Stretch:
    """Return those of these steps that make an update."""

    def kept() -> Iterator[np.ndarray]:
        rows = enumerate(batches(steps.start, steps.stop), steps.start)
        return (ids for step, ids in rows if step not in skipped)

    return _Stretch(len(steps) - sum(step in steps for step in skipped), batch_size, kept, corpus)


def _planned(job: "Job") -> dict[str, list[_Stretch]]:
    from d3ds.job.offline_planner import OfflinePlanner

    names = job.fixed_order()
    if names is None:
        raise D3dsError("stage_order: 'influence' needs the model. Train, and export the run.")
    job.check()
    stages = job.plan(names)
    planner, before, stretches = OfflinePlanner(job, stages), 0, {}
    for stage in stages:
        if stage.schedule.measurements or stage.schedule.follows or stage.order.steering:
            what = (
                "mix.steer"
                if stage.order.steering
                else f"schedule.policy: {stage.schedule.describe()}"
            )
            raise D3dsError(
                f"{what} cannot be planned without a run. Train, and export that; or choose a "
                "policy that needs no model."
            )
        steps, segments = range(stage.steps), stage.order.segments
        ranges = stage.config.train.skip_steps
        skipped = {n for a, b in ranges for n in steps[max(a - before - 1, 0) : max(b - before, 0)]}
        plan = partial(planner.batches, stage.name)
        stretches[stage.name] = [
            _without(
                skipped,
                own,
                segments.at(own.start).batch_size * segments.at(own.start).pieces,
                plan,
                stage.corpus,
            )
            for own in segments.of_one_size(0, stage.steps)
        ]
        before += stage.steps
    return stretches


def _write(
    orders: list[_Stretch], job: "Job | None", index: Path | None, tokens: Path | None
) -> None:
    parts = [part for order in orders if order.corpus for part in order.corpus.parts]
    is_masked = any(segment.file.mask is not None for part in parts for segment in part.extents)
    is_masked |= any(isinstance(order.corpus, MaskedCorpus) for order in orders)
    with (
        _writing_index(index, orders) if index else nullcontext() as add_ids,
        writing_tokens(tokens, job.tokenizer) if tokens and job else nullcontext() as writer,
    ):
        for order in orders:
            batches = order.batches()
            while rows := list(islice(batches, _STEPS_PER_WRITE)):
                ids = np.concatenate(rows)
                if add_ids and pieces_in(ids) > 1:
                    raise D3dsError(
                        "--index lists whole samples, and this order has a context ramp. Use "
                        "--tokens; `d3ds ledger` lists each step's pieces"
                    )
                if add_ids:
                    add_ids(samples_of(ids))
                if writer and order.corpus:
                    _add_samples(writer, list(read_samples(order.corpus, ids.tolist())), is_masked)
        if writer and job:
            writer.finish(dropped=0, skipped=0)


def _add_samples(writer: TokenWriter, samples: list[Sample], is_masked: bool) -> None:
    """A document is a sample, one conversation of a packed sample, or one whole branch."""
    ids: list[np.ndarray] = []
    masks: list[np.ndarray] = []
    for sample in samples:
        cuts: Any = [] if sample.position_ids is None else np.flatnonzero(sample.position_ids == 0)
        ids += np.split(sample.input_ids, cuts[1:])
        masks += np.split((sample.labels != IGNORED).astype(np.uint8), cuts[1:])
    writer.add(Encoded([None] * len(ids), ids, masks if is_masked else None))


@contextmanager
def _writing_index(path: Path, orders: list[_Stretch]) -> Iterator[Callable[[np.ndarray], object]]:
    """A `.npy` has a row for each step, or is flat where the batch size changes."""
    sizes, samples = (
        {o.batch_size for o in orders if o.steps},
        sum(o.steps * o.batch_size for o in orders),
    )
    draft = partial_name(path)
    try:
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                if path.suffix == ".npy":
                    shape = (samples // min(sizes), *sizes) if len(sizes) == 1 else (samples,)
                    header = {"descr": "<i8", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    yield lambda ids: file.write(ids.astype("<i8").tobytes())
                else:
                    yield lambda ids: file.write("".join(f"{i}\n" for i in ids.tolist()).encode())
            sync(draft)
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
