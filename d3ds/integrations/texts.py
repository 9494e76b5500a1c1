"""Keeps the text of each sample that a user's loop reads. `incident/texts.py` has the format."""

import json
import shutil
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.ranks import on_rank_zero, rank
from d3ds.console import log
from d3ds.data.samples.targets import TokensFn
from d3ds.errors import D3dsError
from d3ds.files import write_atomically, writing_to
from d3ds.incident.spikes import NORMAL_MAD
from d3ds.incident.texts import TOKENIZER, Texts, read_pointer, texts_folder
from d3ds.integrations.numbering import NumberedSource
from d3ds.store.reader import LOG, TEXTS

PAIR_PARTS = {"prompt": "prompt_ids", "chosen": "chosen_ids", "rejected": "rejected_ids"}
"""The fields of a preference pair that TRL has tokenised."""
_MOST_BYTES = 8 * 2**30  # of all runs' folders; a new one deletes the oldest beyond that
_ODD = 3  # robust standard deviations from the median of the latest samples
_PEERS = 512


class TextKeeper:
    """Takes each sample's tokens or `text` as the loader reads it. Every rank makes one.

    Args:
        tokenizer: The user's, or None. Without one, a sample's `text` comes before its tokens.
        model: Its `name_or_path` may name a tokenizer, which only the commands load.
    """

    def __init__(
        self,
        store: Path,
        sources: Sequence[NumberedSource],
        tokenizer: Any,
        tokens_fn: TokensFn | None,
        model: Any,
    ) -> None:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        if tokenizer is not None and not hasattr(tokenizer, "decode"):
            raise D3dsError(
                f"attach: tokenizer should have a decode(), and is a {type(tokenizer).__name__}"
            )
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._backend = backend if hasattr(backend, "to_str") else None
        self._decode = None if tokenizer is None else tokenizer.decode
        name = str(getattr(model, "name_or_path", None) or "")
        self._name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
        self._store, self._tokens_fn = store, tokens_fn

        pointer = on_rank_zero(lambda: read_pointer(store) or {"folder": uuid.uuid4().hex})
        firsts = accumulate((source.samples for source in sources), initial=0)
        keys = list(zip(firsts, [source.key for source in sources] or [""], strict=False))
        self._texts = Texts(pointer["folder"], keys)
        self._losses: deque[float] = deque(maxlen=_PEERS)
        self._is_announced = self._has_failed = False

    def announce(self) -> None:
        """Name the folder in the store, once the loop has begun. A refused run changes nothing."""
        if self._is_announced or rank():
            return
        self._is_announced, folder = True, self._texts.folder
        with self._without_stopping_the_run():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if known := _spelling(self._backend) if self._backend else self._name:
                write_atomically(folder / TOKENIZER, json.dumps(known))
            with writing_to(self._store):
                write_atomically(self._store / LOG / TEXTS, self._texts.pointer())
            _delete_oldest(folder)

    def set_odd_apart(self, ids: np.ndarray, losses: np.ndarray) -> None:
        """Take a step's samples on this rank. Those that `spikes` may blame are kept for longer."""
        self._losses.extend(losses[np.isfinite(losses)].tolist())
        peers = np.array(self._losses or [0])
        usual = np.median(peers)
        is_odd = abs(losses - usual) > _ODD * np.median(abs(peers - usual)) / NORMAL_MAD
        with self._without_stopping_the_run():
            for sample in ids[is_odd].tolist():
                self._texts.set_apart(sample)

    def keep(self, index: int, sample: Any) -> None:
        if not self._has_failed:
            with self._without_stopping_the_run():
                if (content := self._content_of(sample)) is not None:
                    self._texts.write(int(index), content)

    def _content_of(self, sample: Any) -> str | np.ndarray | None:
        is_pair = isinstance(sample, Mapping) and all(key in sample for key in PAIR_PARTS.values())
        if is_pair and self._decode:
            ids = {name: _as_array(sample[key]).tolist() for name, key in PAIR_PARTS.items()}
            return "\n".join(f"[{name}] {self._decode(ids[name])}" for name in ids)
        text = sample.get("text") if isinstance(sample, Mapping) else sample
        text = text if isinstance(text, str) else None
        if not (self._decode or (self._name and text is None)):
            return text
        tokens = _tokens_of(sample)
        if tokens is None and text is None and self._tokens_fn:
            tokens = _tokens_of(self._tokens_fn(sample))
        if tokens is None:
            return text
        return str(self._decode(tokens.tolist())) if self._decode and not self._backend else tokens

    @contextmanager
    def _without_stopping_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, or a user's decode() on an id that it lacks
            if not self._has_failed:
                log.warning("`d3ds show` and `spikes` will lack the samples' text: %s", error)
            self._has_failed = True


def _tokens_of(sample: Any) -> np.ndarray | None:
    """Return a sample's token ids, less any padding. A pair is inputs and labels."""
    if isinstance(sample, tuple) and sample and np.ndim(sample[0]):
        sample = sample[0]
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    tokens = _as_array(fields.get("input_ids", fields.get("tokens")))
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        return None
    mask = fields.get("attention_mask")
    if getattr(mask, "ndim", 1) == 1 and (mask := _as_array(mask)).shape == tokens.shape:
        return np.asarray(tokens[mask != 0])
    return tokens


def _as_array(value: Any) -> np.ndarray:
    with suppress(TypeError, ValueError):
        return np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    return np.empty(())


def _spelling(backend: Any) -> dict[str, Any]:
    """Return what `decoder_of` needs of a tokenizer of the `tokenizers` library."""
    tokens = map(backend.id_to_token, range(max(backend.get_vocab().values()) + 1))
    return {"tokens": list(tokens), "decoder": json.loads(backend.to_str())["decoder"]}


def _delete_oldest(own: Path) -> None:
    used = []
    for folder in texts_folder().iterdir():
        with suppress(OSError, ValueError):  # another run may be deleting it
            files = [path.stat() for path in folder.iterdir()]
            size = sum(file.st_blocks * 512 for file in files)
            used.append((max(file.st_mtime for file in files), size, folder))
    total = 0
    for _, size, folder in sorted(used, reverse=True):
        if (total := total + size) > _MOST_BYTES and folder != own:
            shutil.rmtree(folder, ignore_errors=True)
