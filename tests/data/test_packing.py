import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.samples import packing
from d3ds.data.samples.sample import collate, count_targets

CHATS = [
    {"prompt": "q" * (1 + i % 7), "completion": chr(97 + i) * (1 + 5 * i % 23)} for i in range(20)
]
SIZES = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny(architecture):
    torch.manual_seed(0)
    extra = {"intermediate_size": 64} if architecture == "llama" else {}
    config = transformers.AutoConfig.for_model(
        architecture, initializer_range=0.2, **SIZES, **extra
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@given(st.lists(st.integers(1, 16)))
def test_best_fit_places_each_item_once_and_leaves_no_two_groups_that_could_be_one(lengths):
    groups = packing.best_fit(lengths, 16)
    totals = sorted(sum(lengths[item] for item in group) for group in groups)
    assert sorted(item for group in groups for item in group) == list(range(len(lengths)))
    assert all(total <= 16 for total in totals)
    assert len(totals) < 2 or totals[0] + totals[1] > 16


@pytest.mark.parametrize("packed", [False, True])
def test_cut_off_answers_are_dropped_and_counted(write, parts, packed):
    # The default template puts 18 bytes around a prompt, and an EOS and a newline after an answer.
    sizes = [(1, 3), (1, 30), (5, 9), (6, 9), (40, 1)]
    records = [{"prompt": "q" * prompt, "completion": "a" * answer} for prompt, answer in sizes]
    records.append({"messages": [{"role": "user", "content": "anyone?"}]})
    [part] = parts(write("a.jsonl", records), seq_len=24, packing=packed)
    assert [count_targets(collate([sample], 256)) for sample in part] == [4, 5, 1]
    stats = part.stats
    assert (stats.documents, stats.truncated, stats.dropped, stats.target_tokens) == (3, 2, 3, 10)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_packed_loss_is_the_unpacked_loss(write, parts, architecture, monkeypatch):
    monkeypatch.setattr(packing, "NEIGHBOURHOOD", 8)
    model, path = tiny(architecture), write("a.jsonl", CHATS)
    [alone], [packed] = parts(path, seq_len=100), parts(path, seq_len=100, packing=True)
    assert len(packed) < len(alone) / 2
    assert packed.fingerprint != alone.fingerprint
    [text] = parts(write("b.txt", "some plain text"), seq_len=12)

    total = terms = 0
    for sample in [*alone, text[0]]:
        logits = model(torch.tensor(sample.input_ids)[None]).logits[0, :-1]
        labels = torch.tensor(sample.labels[1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        terms += int((labels != -100).sum())

    for samples in (alone, packed):
        batch = collate([*samples, text[0]], pad_id=256)
        assert count_targets(batch) == terms
        assert model(**batch, use_cache=False).loss.item() == pytest.approx(total / terms, rel=1e-6)
    del batch["position_ids"]
    assert model(**batch, use_cache=False).loss.item() != pytest.approx(total / terms, rel=1e-4)
