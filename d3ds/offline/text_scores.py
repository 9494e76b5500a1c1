"""Scores that need no model."""

import re
import zlib
from itertools import pairwise

import numpy as np

from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.data.samples.scores import scored_tokens, text_score
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.job.job import Job
from d3ds.offline.pool import chosen_ids, target_of

_BUCKETS = 10_000
_FITTED_SAMPLES = 100_000
_WORDS = re.compile(r"\w+|[^\w\s]+")


def text_scores(job: Job, pool: Corpus, ids: np.ndarray, method: str) -> np.ndarray:
    if method == "dsir":
        return dsir(pool, ids, target_of(job, method), job.tokenizer)
    samples = map(pool.locate, fetching_ahead(pool, ids))
    return np.array([text_score(method, *sample, job.tokenizer) for sample in samples])


def dsir(pool: Corpus, ids: np.ndarray, target: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    """DSIR's log importance weights: the target's likelihood of hashed n-grams, over the pool's."""

    def buckets(corpus: Corpus, index: int) -> list[int]:
        words = _WORDS.findall(tokenizer.decode(scored_tokens(*corpus.locate(index))).lower())
        grams = [*words, *map(" ".join, pairwise(words))]
        return [zlib.crc32(gram.encode()) % _BUCKETS for gram in grams]

    def log_shares(corpus: Corpus) -> np.ndarray:
        counts = np.ones(_BUCKETS)  # one more of each, so that none is impossible
        for index in fetching_ahead(corpus, chosen_ids(corpus, _FITTED_SAMPLES, seed=0)):
            np.add.at(counts, buckets(corpus, index), 1)
        return np.asarray(np.log(counts / counts.sum()))

    ratios = log_shares(target) - log_shares(pool)
    return np.array([ratios[buckets(pool, index)].sum() for index in fetching_ahead(pool, ids)])
