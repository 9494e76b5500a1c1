"""FSDP2 with Muon and AdamW, and PyTorch's distributed checkpoints. Run it again to resume.

torchrun --nproc-per-node 2 examples/fsdp2.py runs/fsdp2 6      # stops after step 6
torchrun --nproc-per-node 2 examples/fsdp2.py runs/fsdp2        # goes on, on any number of ranks
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from counting import counting_sequences, tiny_llama
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import d3ds

output, stop = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else None
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
if not dist.is_initialized():
    dist.init_process_group()

model = tiny_llama()
for module in [*model.model.layers, model]:
    fully_shard(module)
matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]

scheduler = d3ds.attach(
    model,
    counting_sequences(),
    optimizer=optimizers,
    batch_size=8,
    micro_batch_size=2,
    policy="d3",
    window=8,
    steps=16,
    store=output / "sketches.zarr",
)


def training_state() -> dict:
    weights, moments = get_state_dict(model, optimizers)
    # The scheduler's state is the same on every rank. As one text, it is saved once and whole.
    return {"model": weights, "optimizer": moments, "scheduler": json.dumps(scheduler.state_dict())}


# A checkpoint gets its .metadata last, so one that was cut short is passed over.
if saved := sorted(output.glob("step-*/.metadata")):
    state = training_state()
    dcp.load(state, checkpoint_id=saved[-1].parent)
    set_state_dict(
        model, optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    scheduler.load_state_dict(json.loads(state["scheduler"]))

for batches in scheduler.by_step():
    for batch in batches:
        loss = model(**batch).loss
        (loss / len(batches)).backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    print(f"step {scheduler.step}: loss {loss.item():.6f}")
    if scheduler.step % 4 == 0:
        dcp.save(training_state(), checkpoint_id=output / f"step-{scheduler.step:08d}")
    if scheduler.step == stop:
        break
