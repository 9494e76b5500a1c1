"""The tables with which the scan reads tokens as words, whatever their case and spacing."""

import json
import re
import unicodedata
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from d3ds.console import log
from d3ds.data.tokens.tokenizer import ByteTokenizer, decoder_of
from d3ds_kernels import scan
from d3ds_kernels.hashing import splitmix

_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c].+[|\uff5c]>|</?s>|<(bos|eos|pad|unk|\w+_of_turn)>"
    r"|\[(BOS|EOS|PAD|UNK|CLS|SEP|/?INST)\]"
)
# Accents, soft hyphens, marks of direction and of joining, and variation selectors.
_DROPPED = re.compile("[\u0300-\u036f\xad\u200c-\u200f\u2060\ufe00-\ufe0f\ufeff]")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212\u200b", "''\"\"---- ")
# Thai and Lao, Myanmar, Khmer, kana, and the ideographs.
_UNSPACED = (
    *((0xE00, 0xF00), (0x1000, 0x10A0), (0x1780, 0x1800)),
    *((0x3005, 0x3100), (0x3400, 0xA000), (0x20000, scan.CODE_POINTS)),
)

Splitting = Literal["words", "words and signs", "characters"]
_KINDS = {  # of a letter or digit, and of any other character that is no space
    "words": (scan.JOINED, scan.SKIPPED),
    "words and signs": (scan.JOINED, scan.ALONE),
    "characters": (scan.ALONE, scan.ALONE),
}


class Tables(NamedTuple):
    """What the kernel takes, to split tokens into words in one way."""

    spelling: scan.Spelling
    alphabet: scan.Alphabet


class Vocabulary:
    """What each token spells. A special token, such as the EOS, spells a space."""

    def __init__(self, decoder_state: dict[str, Any] | None) -> None:
        pieces = _pieces(decoder_state)
        self.size, self._special = len(pieces), set[str]()
        for number, piece in enumerate(pieces):
            if _SPECIAL_TOKEN.fullmatch(text := piece.decode(errors="replace").strip()):
                pieces[number] = b" "
                self._special.add(text)
        pieces.append(b" ")
        # A tokenizer with a token for each byte can spell any character.
        has_bytes = any(len(piece) == 1 and piece[0] >= 0x80 for piece in pieces)
        texts = (piece.decode(errors="ignore").strip() for piece in pieces)
        self._known = None if has_bytes else set(_fold("".join(t for t in texts if len(t) == 1)))
        symbols = np.frombuffer(b"".join(pieces), np.uint8)
        self._bytes = _spelling(symbols, np.array(list(map(len, pieces))))

    def tables(self, splitting: Splitting) -> Tables:
        """Abbreviate each token that has at most one word to a new row of the alphabet."""
        (symbols, starts), letters = self._bytes, _alphabet(splitting)
        hashes, kinds, is_short = scan.abbreviations(self._bytes, letters)
        lengths, firsts = np.diff(starts), starts[:-1][is_short]
        symbols, is_kept = symbols[: starts[-1]].copy(), np.repeat(~is_short, lengths)
        symbols[firsts], is_kept[firsts] = len(letters.kinds) + np.flatnonzero(is_short), True
        alphabet = scan.Alphabet(
            letters.starts, np.vstack([letters.hashes, hashes]), np.vstack([letters.kinds, kinds])
        )
        return Tables(_spelling(symbols[is_kept], np.where(is_short, 1, lengths)), alphabet)

    def text(self, tokens: np.ndarray) -> str:
        """Spell some tokens, less a character that their range cuts through."""
        spelt, _ = scan.spell(tokens.astype(np.uint32), self._bytes)
        return str(spelt.astype(np.uint8).tobytes().decode(errors="ignore"))

    def without_unknown(self, text: str) -> str:
        """Take out what the tokenizer loses: the marks that it strips, and unknown characters."""
        if not (unknown := self._unknown_in(text)):
            return text
        spelt = {ord(own): "" if unicodedata.category(own) == "Mn" else " " for own in unknown}
        return _fold(text).translate(spelt)

    def readings(self, passage: str) -> list[str]:
        """Return what a passage may spell in the data: with special tokens as text, or as such."""
        shaped = r"<[^<>\s]+>|\[[A-Z/]+\]"
        bare = re.sub(shaped, lambda found: " " if found[0] in self._special else found[0], passage)
        if unknown := "".join(sorted(self._unknown_in(bare))):
            log.warning("--text: the tokenizer has no token for %r, so those are ignored", unknown)
        return [self.without_unknown(text) for text in (passage, bare)]

    def _unknown_in(self, text: str) -> set[str]:
        if self._known is None:
            return set()
        return {own for own in set(_fold(text)) - self._known if not own.isspace()}


def _spelling(symbols: np.ndarray, lengths: np.ndarray) -> scan.Spelling:
    padded = np.pad(symbols.astype(np.uint32), (0, scan.COPIED_SYMBOLS))
    return scan.Spelling(padded, np.cumsum(np.pad(lengths, (1, 0)), dtype=np.uint32))


def _pieces(decoder_state: dict[str, Any] | None) -> list[bytes]:
    """Return each token's bytes in the middle of a text. They may be a part of a character."""
    if decoder_state is None:
        return [*(bytes([byte]) for byte in range(256)), ByteTokenizer.EOS.encode()]
    tokens, rules = [token or "" for token in decoder_state["tokens"]], decoder_state["decoder"]
    if '"ByteLevel"' in json.dumps(rules):
        byte_of = ByteTokenizer()._vocabulary()
        return [
            bytes(map(byte_of.__getitem__, token))
            if set(token) <= byte_of.keys()
            else token.encode()
            for token in tokens
        ]
    # A decoder treats the first and the last token apart, so each goes between two others.
    decode = decoder_of(decoder_state | {"tokens": [*tokens, "a"]})
    other, has_bytes = len(tokens), '"ByteFallback"' in json.dumps(rules)
    after = len(decode(np.array([other, other]))) - 1
    return [
        bytes.fromhex(token[3:5])
        if has_bytes and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token)
        else decode(np.array([other, number, other]))[1:-after].encode()
        for number, token in enumerate(tokens)
    ]


@cache
def _alphabet(splitting: Splitting) -> scan.Alphabet:
    starts, points, is_letter, is_space = _folded()
    letter, sign = _KINDS[splitting]
    kinds = np.where(is_letter, np.where(_is_unspaced(points), scan.ALONE, letter), sign)
    kinds = np.where(is_space, scan.SKIPPED, kinds).astype(np.uint8)
    hashes = np.column_stack([np.full(len(points), scan.CHARACTER_BASE), _hashes(points)])
    return scan.Alphabet(starts, hashes, np.column_stack([kinds, kinds]))


def unspaced_words() -> np.ndarray:
    """Return the hashes of the words that are one character of a script without spaces."""
    return _hashes(np.concatenate([np.arange(*bounds) for bounds in _UNSPACED]))


def _is_unspaced(points: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.ravel(_UNSPACED), points, "right") % 2 == 1


def _hashes(points: np.ndarray) -> np.ndarray:
    return np.asarray(splitmix.py_func(points.astype(np.uint64), 0))


def _fold(text: str) -> str:
    """Take the case, the accents and the typography out of a text."""
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return _DROPPED.sub("", text.translate(_TYPOGRAPHY))


@cache
def _folded() -> tuple[np.ndarray, ...]:
    """Fold every code point's case and form. Also tell which results are letters, and spaces."""
    # NUL separates them, so that one call folds all. It is a space itself.
    folded = _fold(" \0" + "\0".join(map(chr, range(1, scan.CODE_POINTS)))).split("\0")
    folded = [characters[: scan.MOST_FOLDED] for characters in folded]
    text = "".join(folded)
    groups = np.array([category[0] for category in map(unicodedata.category, text)])
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    is_space = (groups == "Z") | (points < 0x20) | (points == 0x85)
    starts = np.cumsum([0, *map(len, folded)], dtype=np.uint32)
    return starts, points, np.isin(groups, ["L", "M", "N"]), is_space
