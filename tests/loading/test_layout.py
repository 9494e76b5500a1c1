"""Sharing a step among ranks and passes, and running it without padding."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from d3ds.integrations.laying_out import pad_collate
from d3ds.loading.layout import Layout
from tests.integrations.test_hf import make_trainer, samples
from tests.support.neighbours import isolated


def sizes_of(tokens):
    return np.column_stack([tokens, np.square(tokens)])


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=60),
    st.integers(1, 5),
    st.integers(1, 4),
    st.sampled_from(["unpadded", "grouped"]),
    st.none() | st.integers(200, 700),
)
def test_every_sample_is_computed_once_within_the_bounds(tokens, ranks, micro, mode, bound):
    tokens = np.array(tokens)
    passes = Layout(mode, 16, bound).arrange(sizes_of(tokens), ranks, micro)
    parts = [part for own in passes for part in own]
    assert sorted(np.concatenate(parts)) == list(range(len(tokens)))
    assert {len(own) for own in passes} == {ranks}
    held = [
        tokens[p].sum() if mode == "unpadded" else len(p) * max(tokens[p], default=0) for p in parts
    ]
    if bound is not None:
        assert max(held) <= bound
    elif len(tokens) % (ranks * micro) == 0:  # a training step: the engine counts on these
        assert (len(parts), min(held) > 0) == (len(tokens) // micro, True)
        assert mode == "unpadded" or max(held) <= micro * tokens.max()


@pytest.mark.parametrize("seed", range(8))
def test_a_pass_is_nearly_as_even_as_the_best_of_all(seed):
    tokens = np.random.default_rng(seed).integers(1, 100, 9)
    layout, costs = Layout("unpadded", 8), 48 * tokens + tokens**2
    every_way = np.array(list(itertools.product(range(3), repeat=9)))
    best = np.max([(every_way == rank) @ costs for rank in range(3)], axis=0).min()
    work = layout.work(sizes_of(tokens), layout.arrange(sizes_of(tokens), 3, 3))
    assert (work.tokens, work.positions, work.cost) == (tokens.sum(), tokens.sum(), costs.sum())
    assert best <= work.cost_of_slowest / 3 <= 11 / 9 * best  # Graham's bound


def test_other_ranks_are_kept_busy_beside_a_long_sample():
    sizes = sizes_of(np.array([100] + [10] * 23))
    layout = Layout("unpadded", 10**6)
    passes = layout.arrange(sizes, 2, 6)
    assert [len(part) for part in passes[0]] == [1, 10]
    assert layout.work(sizes, passes).ratios()["waiting"] < 1.04


def test_padding_and_waiting_of_the_fixed_layout():
    sizes, layout = sizes_of(np.array([1, 3, 2, 6])), Layout("fixed", 10**9)
    assert layout.work(sizes, layout.arrange(sizes, 2, 2)).ratios() == pytest.approx(
        {"padding": 18 / 12, "waiting": 24 / 18}, abs=1e-3
    )


SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24, "num_key_value_heads": 1, "pad_token_id": 0}
FACTORS = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONG_ROPE = {"rope_parameters": FACTORS, "original_max_position_embeddings": 10, "pad_token_id": 0}
BY_PLACE = {
    "moe_layers": [],
    "intermediate_size_mlp": 8,
    "no_rope_layers": [0, 0],
    "floor_scale": 9,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": ("llama", {}, True),
    "gpt2": ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, True),
    "gpt_neox": ("gpt_neox", {}, True),
    "a sliding window": ("mistral", {"sliding_window": 4}, True),
    "eager attention": ("llama", {"attn_implementation": "eager"}, False),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    "ALiBi": ("bloom", {}, False),
    "LongRoPE": ("phi3", LONG_ROPE, True),
    "LongRoPE, padded": ("phi3", LONG_ROPE | {"attn_implementation": "eager"}, False),
    "queries scaled by place": ("llama4_text", BY_PLACE, False),
    "positions from 2": ("roberta", {"is_decoder": True, "pad_token_id": 0} | NO_DROPOUT, False),
}


def network(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def uneven(count=12):
    generator = np.random.default_rng(0)
    rows = [generator.integers(1, 30, generator.integers(2, 20)) for _ in range(count)]
    return [{"input_ids": row, "labels": row} for row in map(torch.from_numpy, rows)]


def attach(model, dataset, **keywords):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    settings = {"policy": "shuffle", "layout": "auto", "batch_size": 12, "micro_batch_size": 4}
    return d3ds.attach(model, dataset, optimizer=optimizer, **settings | keywords)


def alone(model, sample):
    return model(**{key: value[None] for key, value in sample.items()}).loss


@pytest.mark.parametrize("bound", [None, 30])
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_that_of_each_sample_by_itself(name, bound):
    kind, settings, is_unpadded = MODELS[name]
    model, reference, data = network(kind, **settings), network(kind, **settings), uneven()
    targets = [len(sample["labels"]) - 1 for sample in data]
    (
        sum(alone(reference, s) * n for s, n in zip(data, targets, strict=True)) / sum(targets)
    ).backward()
    scheduler = attach(model, data, micro_batch_tokens=bound)
    batches = next(scheduler.by_step())
    for batch, weight in zip(batches, scheduler.loss_weights, strict=True):
        (model(**batch).loss * weight / len(batches)).backward()
    for (name, found), wanted in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-6, rtol=1e-4, msg=name)
    positions = [batch["input_ids"].numel() for batch in batches]
    assert sum(positions) == scheduler.work.positions
    assert (sum(positions) == sum(targets) + len(data)) == is_unpadded
    assert max(positions) <= bound if bound else len(batches) == 3


def test_attention_is_computed_for_each_sample_and_not_for_the_row(monkeypatch):
    model, data, seen = network("llama"), uneven(), []
    batches = next(attach(model, data).by_step())
    sdpa = torch.nn.functional.scaled_dot_product_attention
    watched = lambda q, *rest, **more: seen.append(q.shape[2]) or sdpa(q, *rest, **more)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    for batch in batches:
        model(**batch)
    assert sorted(seen) == sorted(2 * [len(sample["labels"]) for sample in data])


def test_tokens_that_see_later_ones_still_do_in_a_row():
    from transformers.masking_utils import create_causal_mask

    def with_an_image(**keywords):
        is_image = (keywords["position_ids"] > 0) & (keywords["position_ids"] < 4)
        return create_causal_mask(**keywords, block_sequence_ids=is_image.long() - 1)

    model, reference, data = network("llama"), network("llama"), uneven(4)
    [batch] = next(attach(model, data, batch_size=4).by_step())
    with mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", with_an_image):
        found = model(**batch).logits[0]
        wanted = [reference(sample["input_ids"][None]).logits[0] for sample in data]
    order = [int(n) for n in batch["cu_seq_lens_q"].diff()]
    wanted.sort(key=lambda logits: order.index(len(logits)))
    torch.testing.assert_close(found, torch.cat(wanted))


def test_auto_moves_no_sample_of_a_model_with_a_routers_loss():
    def passes(layout):
        scheduler = attach(network("mixtral", output_router_logits=True), uneven(), **layout)
        next(scheduler.by_step())
        return [part.ids.tolist() for part in scheduler.micro_batches]

    padded = {"collate_fn": pad_collate}
    fixed = passes({"layout": "fixed"} | padded)
    assert passes({"layout": "auto"}) == fixed != passes({"layout": "grouped"})


def test_a_mixture_of_experts_is_unpadded_though_its_rounding_depends_on_neighbours():
    model, data = network("mixtral"), uneven(4)
    wanted = sum(alone(model, sample) * (len(sample["labels"]) - 1) for sample in data)
    [batch] = next(attach(model, data, batch_size=4).by_step())
    assert batch["input_ids"].shape == (1, sum(len(sample["labels"]) for sample in data))
    torch.testing.assert_close(model(**batch).loss * (batch["labels"] != -100).sum(), wanted)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_leak_that_no_class_shows_is_found_by_the_trial(kind):
    model = network(kind)
    model.model.norm.register_forward_hook(lambda _, __, out: out + 1e-4 * out.roll(1, dims=1))
    with pytest.raises(d3ds.D3dsError, match="would not stay apart"):
        attach(model, uneven(), layout="unpadded")
    assert model.config._attn_implementation == "sdpa"


def test_lora_runs_without_padding_and_has_the_gradient_of_each_sample_by_itself():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, data = peft.get_peft_model(network("llama"), settings), uneven()
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    targets = [len(sample["labels"]) - 1 for sample in data]
    mean = sum(alone(model, s) * n for s, n in zip(data, targets, strict=True)) / sum(targets)
    wanted = torch.autograd.grad(mean, adapters)
    [batch] = next(attach(model, data, layout="unpadded", micro_batch_size=12).by_step())
    assert batch["input_ids"].shape == (1, sum(targets) + len(data))
    found = torch.autograd.grad(model(**batch).loss, adapters)
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-4)


def test_a_prepared_model_still_generates_and_takes_padded_batches():
    model, reference = network("mistral", sliding_window=4), network("mistral", sliding_window=4)
    attach(model, uneven())
    ids = torch.arange(1, 19).view(2, 9)
    for inputs in ({"input_ids": ids[:1]}, {"input_ids": ids, "attention_mask": ids > 2}):
        assert torch.equal(model(**inputs).logits, reference(**inputs).logits)
        made = [each.generate(**inputs, max_new_tokens=3) for each in (model, reference)]
        assert torch.equal(*made)


def test_probes_are_laid_out_too_and_measure_the_same(tmp_path):
    class Watch(d3ds.Policy):
        needs = ("sample_loss", "gradient")

        def plan(self, window):
            return d3ds.Plan()

    data = uneven(24)
    for layout in ("unpadded", "grouped"):
        model = network("llama")
        next(attach(model, data, policy=Watch(), layout=layout, store=tmp_path / layout).by_step())
    unpadded, grouped = (d3ds.open_run(tmp_path / name) for name in ("unpadded", "grouped"))
    wanted = [[alone(model, data[n]).item() for n in row] for row in grouped.array("samples", 0)]
    np.testing.assert_allclose(unpadded.array("sample_loss", 0), wanted, rtol=1e-5)
    np.testing.assert_allclose(
        unpadded.array("gradient", 0), grouped.array("gradient", 0), atol=1e-6
    )


class Watched(list):
    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def read_in_one_step(has_lengths):
    data = Watched(uneven())
    data.read, lengths = [], [len(sample["labels"]) for sample in data] if has_lengths else None
    scheduler = attach(network("llama"), data, lengths=lengths, micro_batch_size=3)
    data.read = []
    next(scheduler.by_step())
    return sorted(set(data.read)), sorted(np.concatenate([p.ids for p in scheduler.micro_batches]))


def test_with_known_lengths_a_rank_reads_only_its_own_samples(ranks):
    known, unknown = (ranks[2].run(read_in_one_step, given) for given in (True, False))
    assert all(read == own for read, own in known)
    assert sorted(known[0][1] + known[1][1]) == list(range(12))
    assert [own for _, own in unknown] == [own for _, own in known]


def test_a_loop_that_ignores_the_weights_is_warned():
    with warnings.catch_warnings(record=True, action="always") as caught:
        list(attach(network("llama"), uneven()))
    assert "Multiply each one's loss by scheduler.loss_weight" in str(caught[0].message)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"layout": "tight"}, "layout should be one of auto, unpadded, grouped, fixed"),
        ({"layout": "fixed", "micro_batch_tokens": 99}, "a layout other than 'fixed'"),
        ({"micro_batch_tokens": 5}, "a sample has 1. tokens; raise it"),
        ({"lengths": [1, 2]}, "lengths has 2 values for 12 samples"),
        ({"layout": "unpadded", "sample_loss_fn": print}, "expects a row for each sample"),
    ],
)
def test_mistakes_are_named(keywords, words):
    with pytest.raises(d3ds.D3dsError, match=words):
        next(attach(network("llama"), uneven(), **keywords).by_step())


@isolated
def trained_by(kind, folder, layout):
    import datasets

    data, positions = datasets.Dataset.from_list(samples()), []
    schedule, args = {"policy": "shuffle", "layout": layout}, {"optim": "sgd", "learning_rate": 0.5}
    trainer = make_trainer(folder, schedule, kind, args=args, train_dataset=data)
    trainer.model.model.embed_tokens.register_forward_pre_hook(
        lambda module, given: positions.append(module.training * given[0].numel())
    )
    trainer.train()
    return {k: v.numpy() for k, v in trainer.model.state_dict().items()}, sum(positions)


@pytest.mark.parametrize("kind", ["scheduled", "trl"])
def test_trainer_and_trl_end_at_the_same_weights_with_no_padding(ranks, tmp_path, kind):
    before = ranks[2].run(trained_by, kind, tmp_path / "a", None)
    after = ranks[2].run(trained_by, kind, tmp_path / "b", "unpadded")
    for name, weights in before[0][0].items():
        np.testing.assert_allclose(after[0][0][name], weights, atol=1e-5, err_msg=name)
    ledger = d3ds.open_run(tmp_path / "b").ledger
    tokens = sum(len(samples()[n]["input_ids"]) for n in ledger.flat)
    assert (ledger == d3ds.open_run(tmp_path / "a").ledger).all()
    assert after[0][1] + after[1][1] == tokens < before[0][1] + before[1][1]
