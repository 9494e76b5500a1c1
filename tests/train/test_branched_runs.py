"""Runs on conversations with branches, against each answer alone after its own history."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import d3ds
from d3ds.backends.choose import backend_for
from d3ds.config.loading import load_config
from d3ds.config.train import TrainConfig
from d3ds.data.samples.sample import IGNORED, Sample, count_targets
from d3ds.data.tokens.token_file import open_token_file
from d3ds.experimental.dynamic_loss import dynamic_weights
from d3ds.incident.history import read_history
from d3ds.incident.spikes import loss_rise, norm_rise
from d3ds.incident.suspects import Examiner, suspects_in
from d3ds.job.job import Job
from d3ds.job.layout import largest_pass, loader_for
from d3ds.loading.batches import Loader
from d3ds.measure.gradients import Gradients
from d3ds.measure.losses import BatchLosses
from d3ds.measure.prober import Prober
from d3ds.model.build import build_model
from d3ds.model.loss import language_loss
from d3ds.train.engine import build_engine
from d3ds.window import Window
from tests.offline.test_offline import on_rank
from tests.support.chats import answer, each_answer_alone, reasoned, source, user, with_tokens
from tests.support.runs import (
    LLAMA,
    assert_identical,
    cli,
    metrics_of,
    summary_of,
    train_on_rank,
    write_config,
    write_records,
)
from tests.watch.reference import assert_close, gradient_of, projected

SYSTEM = {"role": "system", "content": "Think first, and answer in few words. " * 2}
CHATS = [[SYSTEM, *reasoned(seed)] for seed in range(6)]
GPT_OSS = {
    "architecture": "gpt_oss",
    "settings": LLAMA["settings"]
    | {"num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
}
WATCH = {"policy": "shuffle", "watch": True, "watch_dim": 1024}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_tokens(tmp_path_factory.mktemp("qwen"), source("qwen3"))


def config_for(folder, qwen, model=LLAMA, chats=CHATS, watch=False, **train):
    """One step of plain SGD at a rate of 1, so that the weights move by the gradient."""
    path = write_records(folder / "chats.jsonl", [{"messages": chat} for chat in chats])
    settings = {"optimizer": {"type": "SGD", "params": {"lr": 1, "weight_decay": 0}}}
    (folder / "sgd.json").write_text(json.dumps(settings))
    step = {"steps": 1, "batch_size": 6, "lr": 1, "warmup_steps": 0, "lr_schedule": "constant"}
    data = {"train": path, "valid": [], "tokenizer": qwen.name, "seq_len": 400}
    return write_config(
        folder,
        model=model,
        data=data,
        train=step | {"clip": 0, "weight_decay": 0} | train,
        schedule=WATCH if watch else {"policy": "shuffle"},
        deepspeed=str(folder / "sgd.json"),
    )


def first_weights(config):
    job = Job(load_config(config), ranks=2)
    torch.manual_seed(0)
    return build_model(job.config.model, job.architecture)


def alone(model, qwen, chats=CHATS):
    """Return each conversation's summed loss and its targets, from a pass for each answer."""
    sums, counts = [0] * len(chats), np.zeros(len(chats))
    for number, chat in enumerate(chats):
        for prompt, said in each_answer_alone(qwen, chat):
            logits = model(torch.tensor([prompt + said])).logits[0, len(prompt) - 1 : -1]
            sums[number] += torch.nn.functional.cross_entropy(
                logits, torch.tensor(said), reduction="sum"
            )
            counts[number] += len(said)
    return torch.stack(sums), counts


def assert_moved_by(run, model, loss):
    trained, gradient = (
        AutoModelForCausalLM.from_pretrained(run / "model"),
        gradient_of(model, loss),
    )
    found = torch.cat(
        [(model.get_parameter(n) - trained.get_parameter(n)).ravel() for n in gradient]
    )
    wanted = torch.cat([each.ravel() for each in gradient.values()])
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


def train_and_note_passes(config):
    """Return the positions that each training pass embeds."""
    seen = []

    def note(module, given):
        if isinstance(module, torch.nn.Embedding) and module.training and torch.is_grad_enabled():
            seen.append(given[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        log = train_on_rank(config)
    assert "Error" not in log, log
    return seen


def variant(*values):
    return pytest.param(*values, marks=pytest.mark.variant)


@pytest.mark.parametrize(
    ("model", "train", "shares", "most"),
    [
        (LLAMA, {}, True, 4096),
        (GPT_OSS, {"micro_batch_tokens": 400}, False, 400),
        (LLAMA, {"layout": "fixed", "micro_batch_size": 1}, False, 400),
        variant(LLAMA, {"micro_batch_tokens": 400}, True, 400),
        variant(LLAMA, {"layout": "unpadded", "micro_batch_size": 1}, False, 400),
        variant(GPT_OSS, {"layout": "fixed", "micro_batch_size": 3}, False, 1200),
    ],
)
def test_a_step_has_the_gradient_of_each_answer_alone(
    ranks, qwen, tmp_path, model, train, shares, most
):
    config, run = config_for(tmp_path, qwen, model, **train), tmp_path / "run"
    passes = ranks[2].run(train_and_note_passes, config)
    sums, counts = alone(model := first_weights(config), qwen)
    assert_moved_by(run, model, sums.sum() / counts.sum())
    [ids], [losses] = d3ds.open_run(run).ledger, d3ds.open_run(run).sample_losses
    np.testing.assert_allclose(losses, (sums.detach().numpy() / counts)[ids], rtol=1e-3)
    assert metrics_of(run)[0]["tokens"] == counts.sum()
    assert ("computed" in summary_of(run)) == shares
    assert max(map(max, passes)) <= most


@pytest.fixture(scope="module")
def watched(ranks, qwen, tmp_path_factory):
    """Its passes are so small that a conversation lies in several, and on both ranks."""
    folder = tmp_path_factory.mktemp("watched")
    config = config_for(folder, qwen, watch=True, micro_batch_tokens=400)
    valid = [[SYSTEM, *reasoned(seed)] for seed in (6, 7, 10)]
    path = write_records(folder / "valid.jsonl", [{"messages": chat} for chat in valid])
    assert "finished 1" in ranks[2].first(train_on_rank, config, f"data.valid={path}")
    return SimpleNamespace(config=config, run=folder / "run", valid=valid, valid_path=path)


def assert_sketches(config, run, qwen):
    sums, counts = alone(model := first_weights(config), qwen)
    assert_moved_by(run, model, sums.sum() / counts.sum())
    wanted = []
    for number in d3ds.open_run(run).ledger[0]:
        [own], _ = alone(model, qwen, [CHATS[number]])
        wanted.append(projected(model, gradient_of(model, own / counts.mean())))
    assert_close(d3ds.open_run(run).watched().sketches(0), np.array(wanted), 2e-3)


def test_a_conversations_sketch_is_that_of_all_its_answers(watched, qwen):
    assert_sketches(watched.config, watched.run, qwen)


@pytest.mark.variant
def test_ranks_that_share_a_sequence_count_each_branch_once(ranks, qwen, tmp_path):
    config = config_for(tmp_path, qwen, watch=True, micro_batch_tokens=400, context_parallel=2)
    assert "finished 1" in ranks[2].first(train_on_rank, config)
    assert_sketches(config, tmp_path / "run", qwen)


@pytest.mark.variant
def test_dynamic_loss_weights_whole_conversations(ranks, qwen, tmp_path):
    config = config_for(tmp_path, qwen, micro_batch_tokens=400, reweight="linupper")
    assert "finished 1" in ranks[2].first(train_on_rank, config)
    sums, counts = alone(model := first_weights(config), qwen)
    settings = TrainConfig(steps=1, reweight="linupper")
    weights = dynamic_weights(sums.detach().double().numpy() / counts, settings)
    assert_moved_by(tmp_path / "run", model, sums @ sums.new_tensor(weights / (weights @ counts)))


def test_validation_and_eval_score_every_answer(watched, qwen):
    model = AutoModelForCausalLM.from_pretrained(watched.run / "model")
    sums, counts = alone(model, qwen, watched.valid)
    wanted = pytest.approx(sums.sum().item() / counts.sum(), rel=1e-5)
    assert summary_of(watched.run)["valid_loss"] == wanted
    scores = json.loads(cli("eval", watched.run, "--task", f"perplexity={watched.valid_path}"))
    assert scores["perplexity"]["loss"] == wanted


def blamed(run, folder, chats):
    query = write_records(folder / "query.jsonl", [{"messages": chat} for chat in chats])
    printed = "".join(cli("blame", run, "--query", query, *way) for way in ([], ["--raised"]))
    return {entry["line"]: entry["score"] for entry in map(json.loads, printed.splitlines())}


def test_show_blame_and_export_see_every_branch(watched, qwen, tmp_path):
    for entry in map(json.loads, cli("show", watched.run, "--step", 1).splitlines()):
        thoughts = [turn.get("reasoning_content") for turn in CHATS[entry["sample"]]]
        assert all(thought in entry["text"] for thought in filter(None, thoughts))
    as_context = [
        turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in CHATS[2]
    ]
    answers = [[*as_context[:n], turn] for n, turn in enumerate(CHATS[2]) if turn != as_context[n]]
    found, wanted = (blamed(watched.run, tmp_path, chats) for chats in ([CHATS[2]], answers))
    assert len(found) == 6 and found == pytest.approx(wanted, abs=1e-4)
    cli("export", watched.run, "--tokens", tmp_path / "out")
    exported = open_token_file(tmp_path / "out")
    questions = sum(turn["role"] == "user" for chat in CHATS for turn in chat)
    assert (len(exported.index.lengths), len(exported.index.forks)) == (questions, 0)
    assert exported.mask[:].sum() == metrics_of(watched.run)[0]["tokens"]


def scored(ranks, config, method, *overrides, batched=False):
    output = config.with_name(f"{method}.npz")
    options = {"method": method, "output": output, "limit": None, "batched": batched}
    ranks[2].run(on_rank, "model_scores", config, *overrides, **options)
    with np.load(output) as stored:
        [name] = set(stored) - {"format_version", "kind"}
        return stored[name]


@pytest.mark.parametrize("layout", ["grouped", variant("auto")])
def test_a_probe_gives_a_conversation_one_loss(ranks, qwen, tmp_path, layout):
    config = config_for(tmp_path, qwen, micro_batch_tokens=400, layout=layout)
    sums, counts = alone(first_weights(config), qwen)
    np.testing.assert_allclose(
        scored(ranks, config, "loss"), sums.detach().numpy() / counts, rtol=1e-5
    )


def probe_both_ways(config, answers):
    """Measure one batch: as the job's conversations, and as a plain list of their answers."""
    job = Job(load_config(config), ranks=2)
    backend, found = backend_for(engine := build_engine(job)), []
    for loader in (
        loader_for(backend, job, job.listed[0].corpus),
        Loader(backend, answers, job.collate, count_targets),
    ):
        window = Window(np.arange(len(loader.dataset))[None], seed=0)
        prober = Prober(loader, language_loss, sketch_dim=200, seed=0)
        found.append(prober.measure([Gradients(), BatchLosses()], window))
    engine.destroy()
    return found


def test_a_policy_measures_the_loss_and_gradient_of_each_answer_alone(ranks, qwen, tmp_path):
    answers = [
        Sample(np.array(prompt + said), np.array([IGNORED] * len(prompt) + said))
        for chat in CHATS
        for prompt, said in each_answer_alone(qwen, chat)
    ]
    config = config_for(tmp_path, qwen, micro_batch_tokens=400)
    found, wanted = ranks[2].first(probe_both_ways, config, answers)
    for name in ("loss", "gradient"):
        assert np.linalg.norm(found[name] - wanted[name]) < 1e-5 * np.linalg.norm(wanted[name])


@pytest.mark.variant
def test_d3_resumes_exactly_though_steps_differ_in_their_passes(ranks, qwen, tmp_path):
    config = config_for(tmp_path, qwen, steps=4, batch_size=2, micro_batch_size=1, lr=0.01)
    changes = "deepspeed=zero2", "schedule.policy=d3", "schedule.window=3"
    assert "finished 4" in ranks[2].first(train_on_rank, config, *changes, f"output={tmp_path}/b")
    assert "Stopped" in ranks[2].first(train_on_rank, config, *changes, stop_at=1)
    assert "finished 4" in ranks[2].first(train_on_rank, config, *changes)
    assert_identical(tmp_path / "run", tmp_path / "b")
    counts = np.array([sum(len(said) for _, said in each_answer_alone(qwen, c)) for c in CHATS])
    by_step = counts[d3ds.open_run(tmp_path / "run").ledger].sum(axis=1)
    assert [line["tokens"] for line in metrics_of(tmp_path / "run")] == by_step.cumsum().tolist()


def test_batched_influence_adds_up_a_conversations_answers(ranks, qwen, tmp_path):
    config = config_for(tmp_path, qwen, micro_batch_tokens=400)
    target = write_records(tmp_path / "target.jsonl", [{"messages": reasoned(8)}])
    changes = f"data.target={target}", "deepspeed=zero0"
    found = scored(ranks, config, "influence", *changes, batched=True)
    model = first_weights(config)

    def sketch(chat):
        [loss], _ = alone(model, qwen, [chat])
        return projected(model, gradient_of(model, loss), dim=None)

    wanted = np.array(list(map(sketch, CHATS))) @ sketch(reasoned(8))
    np.testing.assert_allclose(found / found.sum(), wanted / wanted.sum(), rtol=1e-3)


@pytest.mark.parametrize("model", [LLAMA, GPT_OSS])
def test_by_default_a_long_conversation_takes_no_larger_pass(qwen, tmp_path, model):
    turns = ((user(f"Is it {n}?"), answer("No", reasoning_content="Hm")) for n in range(60))
    chat = [SYSTEM, *(turn for pair in turns for turn in pair)]
    config = config_for(tmp_path, qwen, model, [chat] * 6)
    job = Job(load_config(config, ["data.seq_len=2500"]), ranks=2)
    [stage] = job.listed
    assert len(stage.corpus[0].input_ids) > 60_000
    rows, length, _ = largest_pass(job, stage)
    assert 2000 < rows * length <= 4096


def test_check_counts_conversations_and_not_their_branches(qwen, tmp_path):
    config = config_for(tmp_path, qwen, batch_size=2)
    np.save(tmp_path / "kept.npy", np.arange(6) > 2)
    shown = cli("check", config, "--set", f"order.subset={tmp_path / 'kept.npy'}")
    assert "branches: in 4 conversations" in shown
    [row] = (line.split() for line in shown.splitlines() if line.startswith("chats"))
    assert (row[1], row[3]) == ("3", "3")


def test_spikes_traces_a_loop_in_a_conversation_that_is_longer_than_seq_len(ranks, qwen, tmp_path):
    chats = [[user(f"Is it {n}?"), answer(f"It is {n * n}")] for n in range(63)]
    chats.append([user("A"), answer("B"), user("C"), answer("ab" * 180)])
    config = config_for(tmp_path, qwen, chats=chats, steps=16, batch_size=4, lr=0.01)
    changes = "deepspeed=zero0", "train.checkpoint_every=16"
    assert "finished 16" in ranks[2].first(train_on_rank, config, *changes)
    [stage] = read_history(tmp_path / "run")
    assert len(stage.samples.tokens(63)) > 400
    [[step, row]] = np.argwhere(d3ds.open_run(tmp_path / "run").ledger == 63).tolist()
    losses, norms = stage.losses.series(16)
    examined = Examiner(stage, loss_rise(losses), norm_rise(norms)).at(step)
    assert list(examined.repeats) == [row]
    assert [suspect.piece.origin.line for suspect in suspects_in(examined, row)] == [64]
