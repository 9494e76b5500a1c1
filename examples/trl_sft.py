"""TRL's SFTTrainer, or any other subclass of Trainer.

deepspeed --num_gpus 2 --no_local_rank examples/trl_sft.py runs/trl
"""

import sys

import torch
from counting import VOCABULARY, counting_sequences, tiny_llama
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from d3ds.hf import ScheduleMixin


class ScheduledSFTTrainer(ScheduleMixin, SFTTrainer):
    pass


numbers = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
ScheduledSFTTrainer(
    model=tiny_llama(),
    args=SFTConfig(
        sys.argv[1],
        max_steps=16,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        logging_steps=8,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_dict({"input_ids": [s["input_ids"] for s in counting_sequences()]}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="0"),
    schedule={"policy": ["balance", "d3"], "window": 8},
).train()
