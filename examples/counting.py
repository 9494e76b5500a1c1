"""The data of all the examples: each sample counts up in a stride of its own."""

import torch

VOCABULARY = 48


def counting_sequences() -> list[dict[str, torch.Tensor]]:
    starts, strides = torch.arange(VOCABULARY), torch.arange(1, 5)
    rows = [(a + b * torch.arange(16)) % VOCABULARY for a in starts for b in strides]
    return [{"input_ids": row, "labels": row} for row in rows]


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))
