"""The scan against plain Python, on random text under each kind of tokenizer."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from d3ds.find import blocks
from d3ds.find.matches import find_matches
from d3ds.find.query import passage_query
from d3ds.find.sources import open_sources
from tests.data.conftest import from_hub
from tests.support.finding import config_for, find, overlaps, pairs, squeezed, words_and_signs
from tests.support.runs import write_records

WORDS = [
    *("the", "of", "a", "cat", "cats", "catalogue", "it's", "it\u2019s", "snake_case", "x", "42"),
    *("3.14", "(so)", "end.", "well-known", "Café", "naïve", "straße", "ﬁne", "ПРИВЕТ", "λόγος"),
    *("internationalisation", "“said”", "a+b=c", "€5", "Ａｂ", "...", "a" * 30),  # noqa: RUF001
]
SPACES = [*" " * 12, "  ", "\n", "\n\n", "\t", "\xa0"]
STOCK = "answer the question below and think step by step before you reply to it"


def text_of(rng, words):
    return "".join(word + rng.choice(SPACES) for word in words).strip()


def retyped(rng, words):
    return text_of(rng, [rng.choice([str.lower, str.upper, str.title])(word) for word in words])


def trained(kind):
    if kind == "bpe":
        own = Tokenizer(models.BPE())
        own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
        )
    elif kind == "sentencepiece":
        own = Tokenizer(models.Unigram())
        own.normalizer, own.decoder = normalizers.NFKC(), decoders.Metaspace()
        own.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=200, unk_token="<unk>", special_tokens=["<unk>"]
        )
    elif kind == "byte fallback":  # as Llama 2's, with tokens that span words
        own = Tokenizer(models.BPE(byte_fallback=True))
        own.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        own.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=500, limit_alphabet=25, special_tokens=every_byte)
    else:
        own = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        own.normalizer, own.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        own.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=200, special_tokens=["[UNK]"])
    rng, trainer.show_progress = random.Random(0), False
    texts = [write(rng, WORDS) for write in (text_of, retyped) for _ in range(20)]
    own.train_from_iterator([*texts, STOCK, STOCK.upper(), "00123456789"], trainer)
    return own


def saved(folder, kind):
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=trained(kind), eos_token="</s>").save_pretrained(
        folder
    )
    return str(folder)


FROM_HUB = ("openai-community/gpt2", "FacebookAI/xlm-roberta-base")
KINDS = ["bytes", "bpe", "sentencepiece", "byte fallback", "wordpiece"]
KINDS += [pytest.param(name, marks=pytest.mark.variant) for name in FROM_HUB]


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tmp_path_factory):
    if request.param == "bytes" or request.param in FROM_HUB:
        return from_hub(request.param).name
    return saved(tmp_path_factory.mktemp("tokenizer"), request.param)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_TOKENS", 500)


def some_words(rng, most):
    return rng.choices(WORDS, k=rng.randint(1, most))


def test_a_passage_is_found_whatever_its_case_and_spacing(tmp_path, tokenizer):
    rng = random.Random(1)
    documents = [some_words(rng, 60) for _ in range(60)]
    texts = [text_of(rng, words) for words in documents]
    sources, counts = open_sources(config_for(tmp_path, texts, tokenizer=tokenizer), ()), []
    for _ in range(40):
        first = rng.randrange(len(documents) - 1)
        start = rng.randrange(len(documents[first]))  # some go on into the next document
        passage = retyped(
            rng, (documents[first] + documents[first + 1])[start:][: rng.randint(1, 20)]
        )
        passage = passage[rng.randint(0, len(passage) // 4) :]
        found = list(find_matches(sources, passage_query(passage, sources.vocabulary)))
        wanted = [n for n, text in enumerate(texts) if squeezed(passage) in squeezed(text)]
        assert [match.number for match in found] == wanted, passage
        counts.append(min(len(wanted), 2))
    assert set(counts) == {0, 1, 2}


def test_a_benchmark_overlaps_what_plain_python_says(tmp_path, tokenizer):
    rng, records = random.Random(2), []
    for number in range(40):
        stock = STOCK.split() if number % 3 == 0 else []
        records.append((stock + some_words(rng, 18), [*some_words(rng, 25), str(number)]))
    documents = [STOCK.split()]
    for _ in range(150):
        words = rng.choice(rng.choice(records))
        part = words if rng.random() < 0.4 else words[rng.randint(0, 5) :][: rng.randint(8, 18)]
        documents.append(some_words(rng, 9)[1:] + part + some_words(rng, 9)[1:])
    records += [(some_words(rng, 2), [*some_words(rng, 8), str(n)]) for n in range(40, 50)]
    documents += [text for own in records[40:] for text in (*own, own[0] + own[1])]
    texts, records = [retyped(rng, d) for d in documents], [list(map(" ".join, r)) for r in records]
    query = write_records(
        tmp_path / "test.jsonl", [{"question": q, "answer": a} for q, a in records]
    )
    found, wanted = (
        find(config_for(tmp_path, texts, tokenizer=tokenizer), "--query", query),
        overlaps(texts, records),
    )
    assert pairs(found) == sorted(wanted) and 40 < len(wanted) < 140
    shares = [wanted[pair] for pair in pairs(found)]
    assert [entry["overlap"] for entry in found] == pytest.approx(shares, abs=1e-3)


def test_duplicates_are_those_of_plain_python(tmp_path, tokenizer):
    rng = random.Random(3)
    pool = [some_words(rng, 12) for _ in range(60)]
    texts = [retyped(rng, rng.choice(pool) + rng.choice([[], [], ["..."]])) for _ in range(200)]
    keys = list(map(words_and_signs, texts))
    wanted = [(n + 1, keys.index(key) + 1) for n, key in enumerate(keys) if keys.index(key) < n]
    found = find(config_for(tmp_path, texts, tokenizer=tokenizer), "--duplicates")
    assert [(entry["line"], entry["same_as"]["line"]) for entry in found] == wanted
    assert 50 < len(wanted) < 150


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece"])
def test_characters_that_the_tokenizer_lacks_do_not_hide_a_passage(tmp_path, kind):
    texts = ["the cat { of the cats } end.", "the cats"]
    config = config_for(tmp_path, texts, tokenizer=saved(tmp_path / "tokenizer", kind), seq_len=2)
    assert pairs(find(config, "--text", "cat { of the cats } end")) == [(1, 1)]


def test_a_script_without_spaces_takes_two_characters_for_a_word(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E40)))
    query = write_records(tmp_path / "test.jsonl", [{"question": text}])
    config = config_for(tmp_path, [f"前{text[3:28]}。", f"前{text[3:29]}。"])
    assert pairs(find(config, "--query", query)) == [(2, 1)]


def test_any_bytes_are_read_as_python_reads_them(tmp_path):
    rng = np.random.default_rng(4)
    odd = [*([byte] for byte in b"ab \xc3\xa9\xe2\x82\xac\xf0\xf7\xff"), [*"é".encode()], [256]]
    tokens = np.concatenate([*(odd[n] for n in rng.integers(len(odd), size=9000)), [256]])
    np.save(path := tmp_path / "tokens.npy", tokens.astype("<u2"))
    starts = np.append(0, 1 + np.flatnonzero(tokens == 256))
    texts = [
        bytes(own[:-1].tolist()).decode(errors="replace") for own in np.split(tokens, starts[1:-1])
    ]
    for passage in ("ab", "ae", "b a a"):
        wanted = [
            at + 1
            for at, text in zip(starts, texts, strict=False)
            if squeezed(passage) in squeezed(text)
        ]
        found = find(config_for(tmp_path, str(path)), "--text", passage)
        assert [entry["line"] for entry in found] == wanted and wanted
