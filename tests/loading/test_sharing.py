"""`share_prefixes`, against the same model without it."""

import copy
import logging
import pickle
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen

import d3ds
from d3ds.loading.prefix_tree import documents_in, prefix_tree
from tests.loading.test_layout import MODELS, network
from tests.support.simulated_flash import flash_attention_on
from tests.support.simulated_gpu import SimulatedGpu

WIDE = {"initializer_range": 0.3}
STEM = list(range(1, 21))
ROWS = [[*STEM, 3, 4, 5], STEM[:17] + [9] * 9, STEM, [7, 7, 7], [*STEM, 3, 4, 6, 8]]
ROWS += [STEM[:2] + [25] * 8]
DISTINCT = len({tuple(row[: n + 1]) for row in ROWS for n in range(len(row))})
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {name: MODELS[name][:2] for name in ("llama", "gpt2", "gpt_neox", "a sliding window")}
SHARING |= {"experts": ("mixtral", EXPERTS), "two kinds of layer": ("gemma3_text", WINDOWS)}
NOT_SHARING = {
    "eager attention": "its attention is 'eager'",
    "convolutions": "would carry one sample over",
    "LongRoPE": "depend on a sample's length",
    "positions from 2": "a trial showed",
}


def batch_of(side, rows=ROWS):
    pad = torch.nn.utils.rnn.pad_sequence
    if side == "joined":
        ids = torch.tensor(np.concatenate(rows))[None]
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
        labels = ids.masked_fill(positions == 0, -100)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
    ids = pad(list(map(torch.tensor, rows)), True, 0, side)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


@contextmanager
def counting_positions(model):
    """Yields the number of positions that each pass embeds."""
    seen, embedding = [], model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0].numel())):
        yield seen


def assert_same_gradients(model, reference, bound=1e-5):
    found, wanted = (
        torch.cat([p.grad.float().cpu().ravel() for p in each.parameters() if p.requires_grad])
        for each in (model, reference)
    )
    assert (found - wanted).norm() < bound * wanted.norm()


def positions_of_the_same_pass(model, reference, batch):
    with counting_positions(model) as seen:
        found, wanted = (each(**batch, output_hidden_states=True) for each in (model, reference))
    is_token = batch["input_ids"] > 0
    for one, other in zip(
        (found.logits, *found.hidden_states), (wanted.logits, *wanted.hidden_states), strict=True
    ):
        torch.testing.assert_close(one[is_token], other[is_token], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found.loss, wanted.loss)
    found.loss.backward()
    wanted.loss.backward()
    assert_same_gradients(model, reference)
    return seen[-1]


@pytest.mark.parametrize("side", ["right", "left", "joined"])
@pytest.mark.parametrize("name", SHARING)
def test_each_distinct_prefix_is_computed_once_and_nothing_else_changes(name, side):
    kind, settings = SHARING[name]
    reference = network(kind, **WIDE | settings)
    model = d3ds.share_prefixes(d3ds.share_prefixes(copy.deepcopy(reference)))
    positions = positions_of_the_same_pass(model, reference, batch_of(side))
    if side != "left":
        assert positions == DISTINCT
    elif name == "gpt2":  # with absolute positions, each row begins at another one
        assert positions == batch_of(side)["input_ids"].numel()
    else:  # five rows follow padding
        assert positions == 5 + DISTINCT


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_lora_and_checkpointing(reentrant):
    def adapted(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, settings).train()

    reference = adapted(network("mistral", sliding_window=5, **WIDE))
    model = adapted(d3ds.share_prefixes(network("mistral", sliding_window=5, **WIDE)))
    assert positions_of_the_same_pass(model, reference, batch_of("right")) == DISTINCT


def test_the_first_pass_under_autocast_gives_every_weight_its_gradient():
    reference = network("llama", **WIDE)
    model = d3ds.share_prefixes(copy.deepcopy(reference))
    for each in (model, reference):
        with torch.autocast("cpu", torch.bfloat16), counting_positions(each) as seen:
            each(**batch_of("right")).loss.backward()
        assert (seen[-1] == DISTINCT) == (each is model)
    assert_same_gradients(model, reference, 0.03)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_shares_with_weights_of_its_own(copied):
    original, reference = d3ds.share_prefixes(network("llama")), network("llama")
    model = copied(original)
    torch.nn.init.zeros_(original.model.norm.weight)
    assert positions_of_the_same_pass(model, reference, batch_of("right")) == DISTINCT


def test_generation_and_a_cache_are_left_alone():
    reference = network("llama", **WIDE).eval()
    model, batch = d3ds.share_prefixes(copy.deepcopy(reference)), batch_of("left")
    model(**batch, use_cache=False)
    del batch["labels"]
    found, wanted = (each.generate(**batch, max_new_tokens=4) for each in (model, reference))
    assert found.equal(wanted)
    assert model(**batch).cache.get_seq_length() == batch["input_ids"].shape[1]
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", NOT_SHARING)
def test_a_model_that_cannot_share_runs_as_before_and_says_why_once(name, caplog):
    kind, settings, _ = MODELS[name]
    reference, batch = network(kind, **settings), batch_of("right")
    with (
        caplog.at_level(logging.WARNING, "d3ds"),
        patch.object(d3ds.console.log, "propagate", True),
    ):
        model = d3ds.share_prefixes(copy.deepcopy(reference))
        for _ in range(2):
            assert positions_of_the_same_pass(model, reference, batch) == batch["input_ids"].numel()
    [line] = [record.message for record in caplog.records if record.name == "d3ds"]
    assert NOT_SHARING[name] in line


@pytest.mark.parametrize("where", ["attention", "lora"])
def test_dropout_takes_the_plain_path_while_it_is_on(where):
    model, batch = (
        network("llama", attention_dropout=0.1 * (where == "attention")),
        batch_of("right"),
    )
    d3ds.share_prefixes(model)
    if where == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1))
    with patch.object(d3ds.console.log, "warning") as warn, counting_positions(model) as seen:
        for is_training in (True, True, False):
            model.train(is_training)(**batch, use_cache=False)
    assert seen[-3:] == [batch["input_ids"].numel()] * 2 + [DISTINCT]
    assert warn.call_count == 1 and f"{where}_dropout" in warn.call_args.args[1]


def test_a_leak_that_no_class_shows_is_found_by_the_trial():
    model = network("llama", **WIDE)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, 1))
    reference, batch = copy.deepcopy(model), batch_of("right")
    d3ds.share_prefixes(model)
    assert positions_of_the_same_pass(model, reference, batch) == batch["input_ids"].numel()


def test_batches_that_a_tree_cannot_stand_for_take_the_plain_path():
    reference, batch = network("llama", **WIDE), batch_of("right")
    model, holed = d3ds.share_prefixes(copy.deepcopy(reference)), batch["attention_mask"].clone()
    holed[0, 3] = 0
    positions, size = torch.arange(holed.shape[1])[None] % 9, holed.numel()
    square = torch.ones(len(ROWS), 1, *2 * holed.shape[1:], dtype=torch.bool)
    for change in [
        {"attention_mask": holed},
        {"position_ids": positions},
        {"attention_mask": square},
    ]:
        assert positions_of_the_same_pass(model, reference, batch | change) == size


def test_an_error_in_a_shared_pass_leaves_the_next_one_plain():
    model, reference = d3ds.share_prefixes(network("llama")), network("llama")
    with pytest.raises(IndexError):
        model(**batch_of("right", [[*STEM, 999], STEM]))
    assert positions_of_the_same_pass(model, reference, batch_of("right", [STEM])) == len(STEM)


def test_only_a_model_or_a_trainer_is_taken():
    with pytest.raises(d3ds.D3dsError, match="takes a model or a trainer, not a str"):
        d3ds.share_prefixes("gpt2")


@given(st.lists(st.lists(st.sampled_from([1, 2, 257]), min_size=1, max_size=6), min_size=1))
def test_the_tree_has_each_distinct_prefix_once_and_each_token_sees_its_own(rows):
    batch = batch_of("right", rows)
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy() > 0
    positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    tree, seen = prefix_tree(ids, positions, documents_in(positions, mask, None), True), []
    paths = np.split(tree.paths, tree.path_bounds[1:-1])
    for path, new in zip(paths, np.diff(tree.branch_bounds), strict=True):
        seen += [tuple(tree.tokens[path[: n + 1]]) for n in range(len(path) - new, len(path))]
    assert len(set(seen)) == len(seen) and tree.positions.tolist() == [len(s) - 1 for s in seen]
    for row, places in zip(rows, tree.places, strict=True):
        assert [seen[n] for n in places[: len(row)]] == [
            tuple(row[: n + 1]) for n in range(len(row))
        ]


@pytest.mark.parametrize("side", ["right", "left"])
def test_on_a_gpu_a_layer_makes_one_call(side):
    reference = network("mistral", sliding_window=19, head_dim=8, **WIDE)
    reference(**batch_of(side)).loss.backward()
    with SimulatedGpu().installed() as gpu, flash_attention_on(gpu):
        model = network("mistral", sliding_window=19, head_dim=8, **WIDE).to("cuda", torch.float16)
        batch = {key: value.to("cuda") for key, value in batch_of(side).items()}
        d3ds.share_prefixes(model)(**batch)
        with patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as attend:
            model(**batch).loss.backward()
        assert [len(call.args[0]) for call in attend.call_args_list] == 2 * [
            DISTINCT + 5 * (side == "left")
        ]
        assert_same_gradients(model, reference, 0.01)


def test_flash_attention_gets_each_branch_with_its_path():
    """Like FlashAttention, the stand-in aligns a causal mask at the lower right."""

    def flash(module, query, key, value, mask, cu_seq_lens_q=None, cu_seq_lens_k=None, **_):
        sdpa, outputs = torch.nn.functional.scaled_dot_product_attention, []
        if cu_seq_lens_q is None:
            return sdpa(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2), None
        keys = (each.tensor_split(cu_seq_lens_k[1:-1].long(), 2) for each in (key, value))
        for q, k, v in zip(query.tensor_split(cu_seq_lens_q[1:-1].long(), 2), *keys, strict=True):
            sees = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(
                k.shape[2] - q.shape[2]
            )
            outputs.append(sdpa(q, k, v, sees, enable_gqa=True))
        return torch.cat(outputs, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("flash_stand_in", flash)
    transformers.AttentionMaskInterface.register("flash_stand_in", lambda **_: None)
    model, reference = network("llama", **WIDE), network("llama", **WIDE)
    model.config._attn_implementation = "flash_stand_in"
    d3ds.share_prefixes(model)
    assert positions_of_the_same_pass(model, reference, batch_of("right")) == DISTINCT


def sharded_step(engine_name):
    """Only rank 0's batch has a common prefix. Returns the positions of a rank's last pass."""
    import deepspeed
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    batches = [batch_of("right"), batch_of("right", [STEM, STEM[::-1]])]
    reference, model = network("llama", **WIDE), d3ds.share_prefixes(network("llama", **WIDE))
    model.gradient_checkpointing_enable()
    if engine_name == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module)
    sgd, plain = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference))
    run, backward, step = model, torch.Tensor.backward, sgd.step
    if engine_name != "fsdp2":
        zero = {"stage": int(engine_name[-1]), "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        config |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
        run = deepspeed.initialize(model=model, optimizer=sgd, config=config)[0]
        backward, step = run.backward, run.step
    for _ in range(3):
        losses = [reference(**batch).loss for batch in batches]
        (sum(losses) / 2).backward()
        plain.step()
        reference.zero_grad()
        with counting_positions(model) as seen:
            loss = run(**batches[dist.get_rank()]).loss
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        backward(loss)
        step()
        model.zero_grad()
    return seen[-1]


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
def test_sharded_ranks_train_as_one_process_would(ranks, engine):
    assert ranks[2].run(sharded_step, engine) == [DISTINCT, 2 * len(STEM)]
