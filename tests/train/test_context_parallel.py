"""`train.context_parallel` on real ranks, against one rank and against plain PyTorch."""

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

from d3ds import attach, open_run
from d3ds.backends.context import Context, share_rows
from d3ds.backends.ranks import all_reduced
from d3ds.config.train import ModelConfig
from d3ds.errors import D3dsError
from d3ds.loading.head import FEWEST_TOKENS
from d3ds.model.build import build_model
from d3ds.model.context_parallel import check_context_parallel
from d3ds.model.loss import language_loss
from tests.support.engines import Awkward, adamw, error_of, token_dataset
from tests.support.runs import (
    assert_equal_to_rounding,
    cli,
    metrics_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)
from tests.support.sweep import assert_same, loss_and_gradients
from tests.support.tiny_models import tiny_config
from tests.train.test_compile import train_compiled
from tests.train.test_training import assert_matches_plain_training

variant = pytest.mark.variant
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LLAMA = {"architecture": "llama", "settings": SIZES}
WINDOWED = {  # with a mask, fewer heads of keys than ranks, and a tiled head
    "architecture": "mistral",
    "settings": SIZES
    | {"sliding_window": 7, "num_key_value_heads": 1, "vocab_size": FEWEST_TOKENS},
    "activation_checkpointing": True,
}


def config_of(case, folder, stage):
    chats = {
        split: [write_chats(folder / f"{split}.jsonl", count, seed=count)]
        for split, count in [("train", 24), ("valid", 5), ("target", 3)]
    } | {"seq_len": 96}
    lines = [{"text": "abcdefg"[n % 5 :] * (1 + n % 4)} for n in range(40)]
    documents = {"train": [write_records(folder / "documents.jsonl", lines)], "seq_len": 23}
    greats = {"policy": "greats", "batched": True, "sketch_dim": 1024}
    sections = {
        "ramp": {"train": {"context_ramp": {"start": 4, "steps": 2}}},
        "documents": {"data": documents | {"separate_documents": True}, "train": {"batch_size": 2}},
        "one sample": {"train": {"batch_size": 1, "micro_batch_size": 1}},
        "chats": {"model": WINDOWED, "data": chats},
        "packed": {"data": chats | {"packing": True, "seq_len": 127}, "train": {"layout": "fixed"}},
        "padded": {"model": WINDOWED, "data": chats, "train": {"layout": "grouped"}},
        "bounded": {"data": chats, "train": {"micro_batch_tokens": 100}},
        "lora": {"model": LLAMA | {"lora": {}}, "data": chats},
        "compiled": {"model": WINDOWED, "data": chats | {"target": []}},
        "reweighted": {
            "model": WINDOWED,
            "data": chats,
            "train": {"reweight": "linupper", "warmup_steps": 1},
        },
        "greats": {"data": chats, "schedule": greats},
    }[case]
    train = {"steps": 4, "micro_batch_size": 2 - (case == "documents"), "checkpoint_every": 4}
    schedule = {"window": 2, "watch": True, "watch_dim": 1024} | sections.get("schedule", {})
    merged = {"train": train | sections.get("train", {}), "schedule": schedule}
    return write_config(folder, **{"model": LLAMA} | sections | merged, deepspeed=f"zero{stage}")


def assert_close(found, wanted, what):
    found, wanted = np.nan_to_num(found), np.nan_to_num(wanted)
    assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted), what


def assert_same_run(run, alone):
    """AdamW hides a gradient's scale, which its norm and the sketches show."""
    assert_equal_to_rounding(run, alone)
    found, wanted = open_run(run), open_run(alone)
    assert found.metrics.keys() == wanted.metrics.keys() >= {"grad_norm", "tokens", "valid_loss"}
    for name in ("grad_norm", "valid_loss"):
        np.testing.assert_allclose(found.metrics[name], wanted.metrics[name], rtol=1e-3)
    np.testing.assert_equal(found.metrics["tokens"], wanted.metrics["tokens"])
    stores = [zarr.open_group(folder / "sketches.zarr", mode="r") for folder in (run, alone)]
    names = [name for name in stores[1].array_keys() if "gradient" in name]
    assert names
    for name in names:
        assert_close(stores[0][name][:], stores[1][name][:], name)
    assert_close(found.watched().source_sums, wanted.watched().source_sums, "sums by source")
    for step in range(1 if "context" not in found.metrics else 2, wanted.steps):
        assert_close(found.watched().sketches(step), wanted.watched().sketches(step), step)


@pytest.mark.parametrize(
    ("case", "stage", "size", "shared"),
    [
        ("ramp", 2, 2, 2),
        ("chats", 3, 2, 2),
        ("documents", 0, 2, 2),
        *(
            pytest.param(*row, marks=variant)
            for row in [
                ("one sample", 1, 2, 2),
                ("packed", 1, 2, 2),
                ("padded", 0, 2, 2),
                ("lora", 2, 2, 2),
                ("reweighted", 2, 2, 2),
                ("greats", 3, 2, 2),
                ("bounded", 3, 4, 2),
                ("documents", 2, 4, 2),
                ("chats", 1, 4, 4),
                ("ramp", 3, 4, 4),
            ]
        ),
    ],
)
def test_it_trains_and_sketches_as_one_rank_would(ranks, tmp_path, case, stage, size, shared):
    config, run, alone = config_of(case, tmp_path, stage), tmp_path / "run", tmp_path / "alone"
    assert "finished 4" in ranks[1].first(train_on_rank, config, f"output={alone}")
    log = ranks[size].first(train_on_rank, config, f"train.context_parallel={shared}")
    assert "finished 4" in log, log
    assert_same_run(run, alone)
    if case not in ("ramp", "reweighted", "lora"):
        assert_matches_plain_training(config, run)


@variant
def test_shared_rows_of_any_length_compile_with_no_break(ranks, tmp_path):
    config = config_of("compiled", tmp_path, stage=3)
    assert "finished 4" in ranks[2].first(train_on_rank, config, f"output={tmp_path / 'alone'}")
    counts = ranks[2].first(train_compiled, config, "aot_eager", "train.context_parallel=2")
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    # One graph trains. The probes have one with shared prefixes, and one without.
    assert counts == (3, 0)


def positions_seen(config):
    """Train, and return the log and the shapes that a block's feed-forward layer was given."""
    shapes = set()

    def note(module, inputs):
        if type(module).__name__ == "LlamaMLP" and inputs[0].requires_grad:
            shapes.add(inputs[0].shape[:2])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        log = train_on_rank(config, "train.context_parallel=2", crash_at=3)
    return log, shapes


def test_a_rank_computes_half_of_each_row_and_the_run_resumes_without_sharing(ranks, tmp_path):
    train = {"steps": 4, "micro_batch_size": 2, "checkpoint_every": 1}
    config = write_config(tmp_path, model=LLAMA, train=train, schedule={"policy": "shuffle"})
    for log, shapes in ranks[2].run(positions_seen, config):
        assert "InterruptedError" in log
        assert (2, 8) in shapes and (2, 16) not in shapes
    assert len(metrics_of(tmp_path / "run")) == 1
    assert "after step 1" in ranks[2].first(train_on_rank, config, stop_at=1)
    assert "after step 2" in ranks[2].first(train_on_rank, config, "train.context_parallel=2")
    assert_matches_plain_training(config, tmp_path / "run")
    cli("export", tmp_path / "run", "--tokens", tmp_path / "tokens")
    assert np.fromfile(tmp_path / "tokens.bin", np.uint16).shape == (4 * 4 * 16,)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (LLAMA, ["--ranks", 3], "2 does not divide 3 ranks"),
        (LLAMA, ["--ranks", 6], "4 does not divide by 3 groups of 2 ranks"),
        (LLAMA, ["--ranks", 3, "--set", "train.context_parallel=3"], "Choose from 1, 2, 4$"),
        (LLAMA, ["--set", "model.settings.attn_implementation=eager"], "attention is 'eager'"),
        (
            {"architecture": "lfm2", "settings": SIZES},
            ["--set", "model.settings.layer_types=[conv, full_attention]"],
            "lfm2 model, since its layers need the whole sequence",
        ),
        (
            {"architecture": "mixtral", "settings": SIZES | {"output_router_logits": True}},
            [],
            "routers' loss",
        ),
    ],
)
def test_check_refuses_what_cannot_be_shared(tmp_path, model, settings, message):
    config = write_config(tmp_path, model=model, train={"context_parallel": 2})
    with pytest.raises(D3dsError, match=message):
        cli("check", config, "--ranks", 2, *settings)


def is_right_if_accepted(kind):
    """Return whether the check accepts the model, after comparing its gradient with autograd's."""
    from d3ds.backends.deepspeed.ulysses import ulysses_context

    model, architecture = ModelConfig(architecture=kind), tiny_config(kind)
    if error_of(check_context_parallel, 2, model, architecture):
        return False
    torch.manual_seed(0)
    network, ids = build_model(model, architecture), torch.randint(3, 250, [2, 37])
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    wanted = loss_and_gradients(network, network(**batch).loss)
    share_rows(network, ulysses_context(2))
    loss, gradients = loss_and_gradients(network, language_loss(network, batch))
    means = {name: all_reduced(gradient) / 2 for name, gradient in gradients.items()}
    assert_same((loss, means), wanted)
    return True


@variant
def test_the_manual_says_which_architectures_can_be_shared(ranks):
    passing = [
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "gemma3",
        "gemma4_text",
        "phi3",
        "olmo2",
    ]
    for kind in [*passing, "gpt2", "llama4_text", "qwen3_5", "gpt_oss"]:
        assert ranks[2].first(is_right_if_accepted, kind) == (kind in passing), kind


def error_under_deepspeeds_own_ulysses():
    import deepspeed
    from deepspeed.runtime.sequence_parallel import parallel_state_sp as mpu
    from deepspeed.utils import groups

    model, config = Awkward(), {"train_batch_size": 2}
    mpu.initialize_sequence_parallel(2)
    try:
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=adamw(model), config=config, mpu=mpu
        )
        return error_of(attach, engine, token_dataset(), policy="shuffle")
    finally:
        groups.mpu = None
        mpu._release_sequence_parallel_groups()


def test_attach_refuses_an_engine_whose_loader_would_repeat_samples(ranks):
    for error in ranks[2].run(error_under_deepspeeds_own_ulysses):
        assert "Ulysses' mpu" in error and "train.context_parallel" in error


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(2, 8))
def test_the_stretches_hold_each_token_once_and_know_its_sample(lengths, size):
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    stretches = [Context(rank, size).own(row, -1)[0] for rank in range(size)]
    joined = torch.cat(stretches)
    assert joined[: sum(lengths)].equal(row[0]) and (joined[sum(lengths) :] == -1).all()
    for rank, stretch in enumerate(stretches):
        counts = np.bincount(stretch % len(lengths), minlength=len(lengths))  # -1 joins the last
        assert Context(rank, size).own_lengths(lengths) == counts.tolist()
