"""The built-in byte tokenizer, and a wrapper for any fast tokenizer of transformers."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from d3ds.data.chat.control_tokens import ESCAPE, ControlTokens, find_control_tokens
from d3ds.data.chat.template import ChatTemplate, Span
from d3ds.data.digest import digest_of
from d3ds.data.readers.records import BrokenRecord
from d3ds.data.remote.answers import ask_once
from d3ds.errors import D3dsError

DEFAULT_TEMPLATE = Path(__file__).parents[1] / "chat" / "default_template.jinja"


class Tokenizer(ABC):
    """The interface that d3ds needs: ids, loss masks, a chat template and a fingerprint."""

    name: str
    vocab_size: int
    eos_id: int
    pad_id: int
    chat_template: str | dict[str, str]
    special_tokens: dict[str, Any]
    """The tokens that a chat template can refer to by name, such as `eos_token`."""
    added_tokens: dict[str, int]
    """The ids of the tokens that are matched whole, before a text is split into words."""
    _prefix: tuple[int, ...] = ()
    """The ids that the tokenizer puts before every text, such as a BOS."""

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Encode documents, each with exactly one EOS, and one BOS if the tokenizer uses that.

        A text that a chat template has written may hold these tokens already. The text of a control
        token becomes that token, here and in `encode_marked`, unless `control_tokens` escaped it.
        """
        bos, eos = self.special_tokens.get("bos_token"), self.special_tokens["eos_token"]
        if bos:
            texts = [text.lstrip() if text.lstrip().startswith(bos) else text for text in texts]
        texts = [text.rstrip() if text.rstrip().endswith(eos) else text for text in texts]
        rows = self._encode_wrapped([text.removesuffix(eos) for text in texts])
        if not (size := len(self._prefix)):
            return rows
        return [ids[size:] if tuple(ids[size : 2 * size]) == self._prefix else ids for ids in rows]

    @abstractmethod
    def _encode_wrapped(self, texts: list[str]) -> list[np.ndarray]:
        """Encode with the tokenizer's own special tokens, and add an EOS if none is last."""

    @abstractmethod
    def encode_marked(
        self, texts: list[str], spans: list[list[Span]]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Encode with nothing added. Also return masks of the tokens that overlap `spans`."""

    @abstractmethod
    def decode(self, ids: ArrayLike) -> str: ...

    def decoder_state(self) -> dict[str, Any] | None:
        """Return the JSON from which `decoder_of` rebuilds `decode`."""
        return None

    @abstractmethod
    def for_transformers(self) -> Any:
        """Return this tokenizer as one of transformers, with the chat template in use."""

    @property
    @abstractmethod
    def control_tokens(self) -> ControlTokens: ...

    def template(self, options: dict[str, Any] | None = None) -> ChatTemplate:
        """Load the chat template. Raises `BrokenRecord` if it can train no conversation."""
        variables = self.special_tokens | (options or {})
        return ChatTemplate(self.chat_template, variables, self.added_tokens)

    def stop_ids(self) -> list[int]:
        """Return the ids that end an answer under the chat template. The EOS may not be one."""
        try:
            tokens = self.template().stop_tokens
        except BrokenRecord:
            return []
        return [self.added_tokens[token] for token in tokens if token in self.added_tokens]

    def stop_texts(self) -> tuple[str, ...]:
        return tuple(map(self.decode, [self.eos_id, *self.stop_ids()]))

    def save(self, folder: str | Path) -> None:
        self.for_transformers().save_pretrained(folder)

    @abstractmethod
    def _vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def _rules(self) -> Any:
        """Return, as JSON, all that decides the ids of a text besides the vocabulary."""

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """A hash of the vocabulary. No library upgrade changes it, so token files record it."""
        return digest_of(self._vocabulary())

    @cached_property
    def template_fingerprint(self) -> str:
        return digest_of(self.chat_template)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers that give the same ids, wherever they are stored."""
        markers = [self.special_tokens.get(key) for key in ("bos_token", "eos_token")]
        return digest_of(self.vocabulary_fingerprint, self._rules(), markers, self.chat_template)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 ends a document or a turn, and pads."""

    EOS = "<|endoftext|>"

    def __init__(self) -> None:
        self.name = "bytes"
        self.vocab_size = 257
        self.eos_id = self.pad_id = 256
        self.chat_template = DEFAULT_TEMPLATE.read_text()
        self.special_tokens = {"eos_token": self.EOS, "pad_token": self.EOS}
        self.added_tokens = {self.EOS: self.eos_id}

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens([self.EOS], self.EOS)

    def _ids(self, text: str) -> np.ndarray:
        # The byte 0xFF never occurs in UTF-8, so it can stand in for the EOS.
        content = text.encode().replace(self.EOS.encode(), b"\xff").replace(ESCAPE.encode(), b"")
        ids = np.frombuffer(content, np.uint8).astype(np.int32)
        ids[ids == 0xFF] = self.eos_id
        return ids

    def _encode_wrapped(self, texts: list[str]) -> list[np.ndarray]:
        return [self._ids(text.removesuffix(self.EOS) + self.EOS) for text in texts]

    def encode_marked(
        self, texts: list[str], spans: list[list[Span]]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        ids = [self._ids(text) for text in texts]
        masks = [np.zeros(len(row), bool) for row in ids]
        for text, marked, mask in zip(texts, spans, masks, strict=True):
            for start, end in marked:
                mask[len(self._ids(text[:start])) : len(self._ids(text[:end]))] = True
        return ids, masks

    def decode(self, ids: ArrayLike) -> str:
        pieces = (bytes([i]) if i < 256 else self.EOS.encode() for i in np.ravel(ids).tolist())
        return b"".join(pieces).decode(errors="replace")

    def for_transformers(self) -> Any:
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self._vocabulary(), merges=[]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        backend.decoder = tokenizers.decoders.ByteLevel()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self.chat_template, **self.special_tokens
        )

    def _vocabulary(self) -> dict[str, int]:
        # The byte-level alphabet of `tokenizers`: unprintable bytes are spelt from U+0100 on.
        unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        letters = {byte: 0x100 + rank for rank, byte in enumerate(unprintable)}
        return {chr(letters.get(byte, byte)): byte for byte in range(256)} | {self.EOS: self.eos_id}

    def _rules(self) -> Any:
        return "bytes"


class TransformersTokenizer(Tokenizer):
    """Calls a fast tokenizer's Rust backend directly, which uses all cores and frees the GIL."""

    def __init__(self, name: str, loaded: Any) -> None:
        loaded.chat_template = loaded.chat_template or DEFAULT_TEMPLATE.read_text()
        self._loaded = loaded
        self._backend = loaded.backend_tokenizer
        # A tokenizer.json can hold the settings of its last use, and would cut documents short.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.name = name
        self.vocab_size = max(self._vocabulary().values()) + 1
        self.eos_id = loaded.eos_token_id
        self.pad_id = self.eos_id if loaded.pad_token_id is None else loaded.pad_token_id
        self.chat_template = loaded.chat_template
        self.special_tokens = dict(loaded.special_tokens_map)
        self._added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: number for number, token in self._added.items()}
        sample = self._backend.encode("a")
        added = takewhile(lambda token: sample.sequence_ids[token] is None, range(len(sample)))
        self._prefix = tuple(sample.ids[token] for token in added)

    def _encode_wrapped(self, texts: list[str]) -> list[np.ndarray]:
        rows = (encoding.ids for encoding in self._encodings(texts, whole_documents=True))
        end = [self.eos_id]
        return [np.array(ids if ids[-1:] == end else ids + end, np.int32) for ids in rows]

    def encode_marked(
        self, texts: list[str], spans: list[list[Span]]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        encodings = self._encodings(texts, whole_documents=False)
        ids = [np.array(encoding.ids, np.int32) for encoding in encodings]
        return ids, [_overlap(e, s) for e, s in zip(encodings, spans, strict=True)]

    def _encodings(self, texts: list[str], *, whole_documents: bool) -> list[Any]:
        """Encode documents with a BOS and no offsets, or conversations with offsets and no BOS."""
        backend = self._backend
        encode = backend.encode_batch_fast if whole_documents else backend.encode_batch
        encodings = encode(texts, add_special_tokens=whole_documents)
        for row, text in enumerate(texts):
            if ESCAPE in text:
                encodings[row] = self._unescaping.encode(text, add_special_tokens=whole_documents)
        return encodings

    @cached_property
    def control_tokens(self) -> ControlTokens:
        template = None
        with suppress(BrokenRecord):
            template = self.template()
        special = {token.content for token in self._added.values() if token.special}
        found = find_control_tokens(self.added_tokens, special, template)
        named = (self.special_tokens.get(f"{name}_token", "") for name in ("bos", "eos", "pad"))
        return ControlTokens([*found, *named], self.special_tokens["eos_token"])

    @cached_property
    def _unescaping(self) -> Any:
        """A copy of the backend that matches control tokens first, and then removes `ESCAPE`."""
        rules, control = json.loads(self._backend.to_str()), set(self.control_tokens.tokens)
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        steps = list(filter(None, [remove, rules["normalizer"]]))
        rules["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in rules["added_tokens"]:
            token["normalized"] &= token["content"] not in control
        if rules["model"]["type"] == "Unigram":  # it would pick them as ordinary pieces
            pieces = rules["model"]["vocab"]
            rules["model"]["vocab"] = [[p, -1e6 if p in control else score] for p, score in pieces]
        return type(self._backend).from_str(json.dumps(rules))

    def decode(self, ids: ArrayLike) -> str:
        return self._backend.decode(np.ravel(ids).tolist(), skip_special_tokens=False)

    def decoder_state(self) -> dict[str, Any]:
        tokens = [self._backend.id_to_token(number) for number in range(self.vocab_size)]
        return {"tokens": tokens, "decoder": json.loads(self._backend.to_str())["decoder"]}

    def for_transformers(self) -> Any:
        return self._loaded

    def _vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def _rules(self) -> Any:
        rules = json.loads(self._backend.to_str())
        return [rules[key] for key in ("normalizer", "pre_tokenizer", "model", "post_processor")]


def _overlap(encoding: Any, spans: list[Span]) -> np.ndarray:
    # Bisecting asks for a few offsets. Listing them all takes longer, and holds the GIL.
    tokens, offsets = range(len(encoding)), encoding.token_to_chars
    mask = np.zeros(len(tokens), bool)
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
        mask[first : bisect_left(tokens, end, key=lambda token: offsets(token)[0])] = True
    return mask


def decoder_of(decoder_state: dict[str, Any] | None) -> Callable[[np.ndarray], str]:
    """Rebuild a tokenizer's `decode`, without the seconds that importing transformers takes."""
    if decoder_state is None:
        return ByteTokenizer().decode
    import tokenizers

    model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    rules = json.dumps({"model": model, "decoder": decoder_state["decoder"]})
    decoder, tokens = tokenizers.Tokenizer.from_str(rules).decoder, decoder_state["tokens"]
    join = " ".join if decoder is None else decoder.decode
    return lambda ids: join([tokens[n] for n in ids.tolist() if n < len(tokens) and tokens[n]])


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, or the tokenizer in a folder or on the hub."""
    if name == "bytes":
        return ByteTokenizer()
    loaded = ask_once(_from_pretrained, name)
    if not hasattr(loaded, "backend_tokenizer"):
        raise D3dsError(f"tokenizer {name}: it has no tokenizer.json form, which d3ds needs")
    # For a model saved without its tokenizer, transformers makes one with no vocabulary.
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise D3dsError(f"tokenizer {name}: there are no tokenizer files there")
    if loaded.eos_token_id is None:
        raise D3dsError(f"tokenizer {name}: it has no eos_token to end documents with")
    return TransformersTokenizer(name, loaded)


def _from_pretrained(name: str) -> Any:
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    try:
        return AutoTokenizer.from_pretrained(
            folder if folder.is_dir() else name, trust_remote_code=False
        )
    except Exception as error:  # transformers, the hub and tokenizers share no narrower class
        reason = str(error).strip().partition("\n")[0]
        raise D3dsError(
            f"tokenizer {name}: this is not `bytes`, and cannot be loaded as a folder or from "
            f"the hub ({reason})"
        ) from error
