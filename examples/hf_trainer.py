"""Hugging Face's Trainer. Run again, it resumes. Add a ZeRO stage to train under DeepSpeed.

deepspeed --num_gpus 2 --no_local_rank examples/hf_trainer.py runs/hf [3]
"""

import sys
from pathlib import Path

import torch
from counting import counting_sequences, tiny_llama
from transformers import TrainingArguments

from d3ds.hf import ScheduledTrainer

output, *stage = sys.argv[1:]
zero = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": int(stage[0]) if stage else 0, "reduce_bucket_size": "auto"},
}
trainer = ScheduledTrainer(  # in place of Trainer
    model=tiny_llama(),
    args=TrainingArguments(
        output,
        max_steps=16,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        logging_steps=8,
        save_steps=8,
        deepspeed=zero if stage else None,
        use_cpu=not torch.cuda.is_available(),  # without it, CPU ranks do not see each other
    ),
    train_dataset=counting_sequences(),
    schedule={"policy": "d3", "window": 8},  # the one new argument
)
trainer.train(resume_from_checkpoint=any(Path(output).glob("checkpoint-*")))
