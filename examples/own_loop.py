"""d3ds in a training loop of your own. Kill it at any moment, and run it again on any ranks.

deepspeed --num_gpus 2 examples/own_loop.py runs/own
"""

import argparse
import os
from pathlib import Path

import deepspeed
import torch
from counting import VOCABULARY, counting_sequences
from transformers import GPT2Config, GPT2LMHeadModel

import d3ds

# Only for CPU ranks: spare them the minute that this optional op takes to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def train(output: Path, steps: int) -> None:
    deepspeed.get_accelerator().set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2))
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
        config={
            "train_batch_size": 8,
            "train_micro_batch_size_per_gpu": 4,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1_000_000},
        },
    )

    scheduler = d3ds.attach(
        engine,
        counting_sequences(),
        policy="d3",
        window=8,
        steps=steps,
        store=output / "sketches.zarr",
    )
    saved = d3ds.load_checkpoint(engine, output / "checkpoints")
    if saved is not None:
        scheduler.load_state_dict(saved["scheduler"])

    for batch in scheduler:
        loss = engine(**batch).loss
        engine.backward(loss)
        ends_step = engine.is_gradient_accumulation_boundary()
        engine.step()
        if ends_step and (scheduler.step % 5 == 0 or scheduler.step == steps):
            state = {"scheduler": scheduler.state_dict()}
            d3ds.save_checkpoint(engine, output / "checkpoints", state, background=True)
            if engine.global_rank == 0:
                print(f"step {scheduler.step}: loss {loss.item():.6f}", flush=True)
    d3ds.wait_for_checkpoint()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--local_rank", type=int)
    arguments = parser.parse_args()
    train(arguments.output, arguments.steps)
