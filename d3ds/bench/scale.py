"""Whether anything that d3ds does on a rank grows with the number of ranks.

It rehearses rank 0 of a 7B job on 8 ranks and on 512, in turns. Each rank trains 2 sequences of
4,096 tokens a step at both sizes, so the global batch grows with the ranks.
"""

import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import d3ds
from d3ds.backends.deepspeed import client_state
from d3ds.bench.figures import Figure, Options, figure, peak_bytes
from d3ds.bench.simulated_rank import FakeBackend, FakeDataset, llama_7b, rank_zero_of
from d3ds.run import manifest

_FEW, _MANY = 8, 512


def run(options: Options) -> list[Figure]:
    layers, window, rounds = (1, 4, 1) if options.quick else (32, 60, 5)
    figures = []
    for policy in ("shuffle", "d3"):
        _rehearse(_FEW, policy, layers=1, window=2)  # imports and compiles
        turns = [
            [_rehearse(ranks, policy, layers, window) for ranks in (_FEW, _MANY)]
            for _ in range(rounds)
        ]
        for name in turns[0][0]:
            few, many = np.array([[found[name] for found in turn] for turn in turns]).T
            figures += [
                figure(f"{policy}, {name}: {_FEW} ranks", few),
                figure(f"{policy}, {name}: {_MANY} ranks", many),
            ]
            if not name.startswith("of that"):
                figures.append(figure(f"{policy}, {name}: {_MANY} over {_FEW}", many / few))
    return figures


def _rehearse(ranks: int, policy: str, layers: int, window: int) -> dict[str, float]:
    """Attach, train two windows, and prepare a checkpoint."""
    with rank_zero_of(ranks), tempfile.TemporaryDirectory(dir=".") as scratch:
        shapes = llama_7b(layers)
        engine, folder = FakeBackend(shapes), Path(scratch)
        with peak_bytes() as rise:
            resident, started = psutil.Process().memory_info().rss, time.perf_counter()
            scheduler = d3ds.attach(
                engine,
                FakeDataset(),
                policy=policy,
                window=window,
                steps=2 * window,
                store=folder / "sketches.zarr",
                count_fn=lambda batch: batch["labels"].numel(),
            )
            attached = time.perf_counter()
            for _ in scheduler:
                engine.steps += 1
            trained, in_training = time.perf_counter(), rise()
            extra = _checkpoint_bytes({"scheduler": scheduler.state_dict()}, shapes, ranks, folder)
            return {
                "start-up in ms": 1e3 * (attached - started),
                "host time of a step in ms": 1e3 * (trained - attached) / engine.steps,
                "peak memory of the process in MB": (resident + rise()) / 1e6,
                "of that, MB added by training": in_training / 1e6,
                "of that, MB added by the end of a save": rise() / 1e6,
                "extra kB in a checkpoint, for each rank": extra / ranks / 1e3,
            }


def _checkpoint_bytes(
    state: dict[str, Any], shapes: dict[str, tuple[int, ...]], ranks: int, folder: Path
) -> int:
    """Count what `save_checkpoint` adds under ZeRO-3: shared files, states and a manifest."""
    own, shared = client_state.split(state)
    pickled = io.BytesIO()
    torch.save(own, pickled)
    files = {
        f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt": 2**32 - 1
        for rank in range(ranks)
        for kind in ("model", "optim")
    }
    manifest.write_manifest(folder, {"shapes": shapes, "files": files})
    listing = (folder / manifest.MANIFEST).stat().st_size
    return sum(map(len, shared.values())) + ranks * pickled.tell() + listing
