"""An unpadded row on the simulated GPU: one attention call for each layer, and a tiled head."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch.nn.attention import varlen

from d3ds.loading.head import FEWEST_TOKENS
from d3ds.loading.sample_losses import token_losses_behind
from d3ds.model.loss import language_loss
from tests.cli.test_bench import race_in_tokens
from tests.loading.test_head import assert_close, gradients
from tests.loading.test_layout import alone, attach, network, uneven
from tests.support.simulated_flash import flash_attention_on
from tests.support.simulated_gpu import SimulatedGpu

SIZES = {"vocab_size": FEWEST_TOKENS, "initializer_range": 0.3, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Each has an architecture, its settings, its precision, and the samples in a row.
IN_ONE_CALL = {
    "grouped heads": ("llama", {}, torch.bfloat16, 6),
    "a sliding window": ("mistral", {"sliding_window": 3}, torch.bfloat16, 6),
    "one sample, in a window": ("mistral", {"sliding_window": 3}, torch.float16, 1),
    "a shared prefix": ("mistral", {"sliding_window": 19}, torch.float16, 6),
    "a scale": ("granite", {"attention_multiplier": 0.05}, torch.bfloat16, 6),
}
ROWS = IN_ONE_CALL | {
    "fp32": ("llama", {}, torch.float32, 6),
    "narrow heads": ("llama", {"head_dim": 4}, torch.bfloat16, 6),
    "dropout": ("llama", {"attention_dropout": 1e-9}, torch.bfloat16, 6),
}


def one_call_for_a_row(device, name):
    """Compares a row with its samples alone, in fp32 on the CPU. Counts `varlen_attn`'s calls."""
    kind, settings, dtype, count = ROWS[name]
    reference, data = network(kind, **SIZES | settings), uneven(count)
    model, shares = copy.deepcopy(reference).to(device, dtype), name == "a shared prefix"
    for sample in data if shares else ():
        sample |= {key: torch.cat([torch.arange(1, 18), row]) for key, row in sample.items()}
    targets = [len(sample["labels"]) - 1 for sample in data]
    wanted = sum(alone(reference, s) * n for s, n in zip(data, targets, strict=True)) / sum(targets)
    sizes = {"batch_size": count, "micro_batch_size": count, "micro_batch_tokens": 256}
    [batch] = next(attach(model, data, layout="auto" if shares else "unpadded", **sizes).by_step())
    with patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as attend:
        loss = language_loss(model, batch)
    assert_close(token_losses_behind(loss).nanmean().cpu(), wanted, 1e-2)
    assert_close(gradients(loss, model).cpu(), gradients(wanted, reference), 5e-2)
    assert all((len(call.args[0]) < len(call.args[1])) == shares for call in attend.call_args_list)
    return attend.call_count


@pytest.mark.parametrize("name", ROWS)
def test_a_row_takes_one_call_in_each_layer_where_flash_attention_can_serve(name):
    with SimulatedGpu().installed() as gpu, flash_attention_on(gpu):
        assert one_call_for_a_row("cuda", name) == (2 if name in IN_ONE_CALL else 0)


@pytest.mark.variant
def test_the_race_against_a_plain_loop_runs_on_the_device(simulated, tmp_path):
    """TRL's own kernel fails in Triton's interpreter, so the other race cannot."""
    found = simulated.first(race_in_tokens, "pretraining", tmp_path)
    assert 0.75 < found["speed over a plain loop"][0] < 1.1
