"""TRL's DPOTrainer, with balanced batches, and each prompt computed once for both of its answers.

deepspeed --num_gpus 2 --no_local_rank examples/trl_dpo.py runs/dpo
"""

import sys

import torch
from counting import VOCABULARY, counting_sequences, tiny_llama
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from d3ds.hf import ScheduleMixin


class ScheduledDPOTrainer(ScheduleMixin, DPOTrainer):
    pass


def pair_of(sample):
    """The better answer counts on, and the worse one repeats the prompt's last number."""
    words = [f" {number}" for number in sample["input_ids"].tolist()]
    return {"prompt": "".join(words[:10]), "chosen": "".join(words[10:]), "rejected": words[9] * 6}


numbers = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
numbers.pre_tokenizer = pre_tokenizers.Whitespace()
ScheduledDPOTrainer(
    model=tiny_llama(),
    ref_model=tiny_llama(),
    args=DPOConfig(
        sys.argv[1],
        max_steps=16,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        logging_steps=8,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list([pair_of(sample) for sample in counting_sequences()]),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="0"),
    schedule={"policy": "balance", "layout": "auto", "window": 8},
).train()
