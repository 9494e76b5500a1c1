"""Each example, as a script on real ranks. Guessing gives a loss of 3.9."""

import re

import pytest

from d3ds.store.contents import summary
from tests.support.neighbours import run_example

EXAMPLES = ["plain_torch", "pipeline", "tensor_parallel", "experts", "megatron_core"]
EXAMPLES += ["hf_trainer", "hf_trainer 3", "trl_sft"]


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_example_trains_in_scheduled_order(ranks, tmp_path, command):
    name, *arguments = command.split()
    printed = ranks[2].first(run_example, name, tmp_path, *arguments)
    assert float(re.findall(r"\bloss'?:? '?([\d.]+)", printed)[-1]) < 3.7, printed
    found = summary(tmp_path)
    assert (found["trained_steps"], found["windows"], found["fallback_windows"]) == (16, 2, 0)
    assert "advantage" in found["arrays"]
