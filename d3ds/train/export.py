"""The end of a run: gathering the engine's weights, and publishing them as a checked model."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.backends.deepspeed.state import whole_state_dict
from d3ds.backends.ranks import on_rank_zero
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.sample import IGNORED
from d3ds.files import partial_name, publish, sync_tree, writing_to
from d3ds.job.job import Job
from d3ds.model.saving import losses_of, require_finite, save_model, verify_saved

_CHECKED_TOKENS = 64  # few enough for a large model on rank 0's CPU


def export_model(engine: Any, job: Job, folder: Path) -> None:
    """Write the engine's model to `folder`. Every rank calls this.

    The folder gets its name only once it has been loaded back, and has given the engine's loss on
    each token of a training sample.
    """
    ids, partial = _checked_tokens(job), partial_name(folder)
    engine.eval()
    with torch.no_grad(), backend_for(engine).probing():
        trained = losses_of(engine, ids.to(engine.device))
    engine.train()
    weights = whole_state_dict(engine)
    # sdpa leaves out some terms, such as a cap on the scores, that all the other kinds have.
    attention = "sdpa" if engine.module.config._attn_implementation == "sdpa" else "eager"
    has_chats = any(isinstance(p, ChatDataset) for stage in job.listed for p in stage.corpus.parts)

    def write_and_check() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        # A model can diverge to a loss in the millions while every weight stays finite.
        require_finite([trained.double().mean().exp()], "the model's perplexity is")
        with writing_to(folder):
            rows = engine.d3ds_choices["token_rows"]
            save_model(
                partial, job.config.model, job.architecture, job.tokenizer, weights, rows, has_chats
            )
            weights.clear()  # so that the host holds one copy at a time
            verify_saved(partial, attention, ids, trained)
            sync_tree(partial)
            shutil.rmtree(folder, ignore_errors=True)
            publish(partial, folder)

    on_rank_zero(write_and_check)


def _checked_tokens(job: Job) -> torch.Tensor:
    """Take the last trained tokens of a sample, where training has changed the model most."""
    sample = job.as_new[-1].corpus.parts[0][0].rows()[-1]
    end = np.flatnonzero(sample.labels != IGNORED)[-1] + 1
    return torch.from_numpy(sample.input_ids[max(end - _CHECKED_TOKENS, 0) : end])[None]
