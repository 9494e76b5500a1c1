"""Start each entry point as local rank 3. Print the devices selected before it joins the others."""

import os
import runpy
import sys

import deepspeed
import torch
import transformers.modeling_utils  # noqa: F401, so that the forks need not import it
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

selected, report = [], os.dup(1)


def join(*arguments, **keywords):
    os.write(report, f"selected {selected}: {command}\n".encode())
    os._exit(0)


deepspeed.get_accelerator().set_device = selected.append
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group = join
os.environ.update(
    RANK="3", LOCAL_RANK="3", WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
)
sys.path.append("examples")
for command in sys.argv[1:]:
    if os.fork() == 0:
        program, *_ = sys.argv = command.split()
        (runpy.run_path if program.endswith(".py") else runpy.run_module)(
            program, run_name="__main__"
        )
        os._exit(1)
    os.wait()
