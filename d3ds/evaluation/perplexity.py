"""Perplexity by source, on samples that are cut as the trainer cuts those that it validates on."""

import math
from itertools import islice
from typing import Any

import numpy as np
import torch

from d3ds.config.data import DataConfig
from d3ds.data.samples.corpus import SourceDataset, open_parts
from d3ds.data.samples.prefetch import read_samples
from d3ds.data.samples.sample import collate
from d3ds.errors import D3dsError
from d3ds.evaluation.request import Scoring
from d3ds.evaluation.scored_model import ScoredModel
from d3ds.job.validation import validation_ids
from d3ds.loading.losses import token_losses

_LONGEST_DEFAULT = 1024


def score_perplexity(scored: ScoredModel, files: list[str], scoring: Scoring) -> dict[str, Any]:
    architecture = scored.network.config.get_text_config()
    positions = getattr(architecture, "max_position_embeddings", None) or math.inf
    seq_len = scoring.seq_len or scored.seq_len or int(min(positions, _LONGEST_DEFAULT))
    if seq_len > positions:
        raise D3dsError(f"--seq-len: {seq_len} is more than the model's {positions} positions")
    fields = {"text_field": scoring.text_field, "domain_field": scoring.domain_field}
    data = DataConfig.parse({"train": [{"path": f, **fields} for f in files], "seq_len": seq_len})
    parts = open_parts(data.train, data, scored.tokenizer, vocab_size=architecture.vocab_size)
    by_source = {part.name: _measure(scored, part, scoring) for part in parts}
    return _summary(*by_source.values()) | {
        "seq_len": seq_len,
        "domains": {name: _summary(samples) for name, samples in by_source.items()},
    }


@torch.no_grad()
def _measure(scored: ScoredModel, part: SourceDataset, scoring: Scoring) -> np.ndarray:
    """Return each sample's summed loss and number of targets, as [samples, 2]."""
    ids, measured = validation_ids(part, scoring.limit), []
    read = (row for sample in read_samples(part, ids) for row in sample.rows())
    while rows := list(islice(read, scoring.eval_batch_size)):
        batch = collate(rows, scored.tokenizer.pad_id)
        on_device = {key: value.to(scored.network.device) for key, value in batch.items()}
        sums = [values.double().sum(dim=1) for values in token_losses(scored.network, on_device)]
        measured.append(torch.stack(sums, dim=1).cpu().numpy())
    counts = part.row_counts(ids)[:, 0]
    return np.add.reduceat(np.concatenate(measured), np.cumsum(counts) - counts)


def _summary(*sources: np.ndarray) -> dict[str, Any]:
    """Pool the sources. The standard error is over samples, whose tokens are not independent."""
    sums, targets = np.concatenate(sources).T
    loss = float(sums.sum() / targets.sum())
    if not math.isfinite(loss):
        raise D3dsError(f"the model's loss is {loss}")
    error = None
    if min(map(len, sources)) > 1:
        spread = sum(len(rows) * np.var(rows @ (1, -loss), ddof=1) for rows in sources)
        error = math.sqrt(spread) / float(targets.sum())
    perplexity = math.exp(min(loss, 700))
    return {
        "perplexity": perplexity,
        "perplexity_stderr": None if error is None else perplexity * error,
        "loss": loss,
        "loss_stderr": error,
        "items": len(sums),
        "tokens": int(targets.sum()),
    }
