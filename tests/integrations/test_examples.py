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


def test_the_example_of_pairs_learns_to_prefer_the_chosen_answers(ranks, tmp_path):
    """It begins at a loss of log 2."""
    printed = ranks[2].first(run_example, "trl_dpo", tmp_path)
    assert float(re.findall(r"\bloss'?:? '?([\d.]+)", printed)[-1]) < 0.6, printed
    found = summary(tmp_path)
    assert (found["trained_steps"], found["windows"], found["fallback_windows"]) == (16, 2, 0)
