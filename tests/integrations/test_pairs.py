"""Preference pairs in TRL's DPOTrainer, against the plain trainer on the same pairs."""

import json
import random
import uuid
import warnings
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import d3ds
from d3ds.backends.ranks import from_all_ranks, on_rank_zero
from d3ds.integrations.pairs import MEANS_OVER_PAIRS, pair_tokens, trainer_loss_of
from d3ds.loading.layout import Layout
from d3ds.store.contents import ledger
from tests.integrations.test_hf import VOCABULARY, model
from tests.support.engines import error_of
from tests.support.neighbours import isolated, relative_error, stored, true_sketch
from tests.support.runs import cli
from tests.watch.reference import assert_close, sketch_of

ARGUMENTS = {
    **{"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "beta": 0.5},
    **{"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "logging_steps": 1},
    **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False},
}
variant = pytest.mark.variant


def words(ids):
    return "".join(f" {n}" for n in ids) + " "


def pairs(count=36, seed=0, answers=(3, 4, 12)):
    """Of very uneven lengths. Chosen answers have the low tokens, and rejected ones the high."""
    draw = random.Random(seed)

    def text(low, high, lengths):
        return words(draw.choices(range(low, high), k=draw.choice(lengths)))

    return [
        {
            "prompt": text(1, VOCABULARY, [2, 5, 20, 40]),
            "chosen": text(1, 10, answers),
            "rejected": text(10, VOCABULARY, answers),
        }
        for _ in range(count)
    ]


def tokenizer():
    import tokenizers
    import transformers

    numbers = tokenizers.models.WordLevel({str(n): n for n in range(1, VOCABULARY)} | {"E": 0}, "E")
    backend = tokenizers.Tokenizer(numbers)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="E")


def dpo_trainer(folder, data, schedule, lora=False, stage=None, network=model, kind=None, **args):
    """Without a schedule, it is TRL's own. All but the first arguments are given by place."""
    import datasets
    import peft
    import trl

    if stage is not None:
        args["deepspeed"] = {
            **dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
            **{"gradient_accumulation_steps": "auto", "zero_allow_untested_optimizer": True},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 400},
        }

    def table(rows):
        if not args.get("precompute_ref_log_probs"):
            return datasets.Dataset.from_list(rows)
        # TRL's ranks read the references from a file beside the dataset's own.
        place = str(folder / "data" / from_all_ranks(uuid.uuid4().hex)[0])
        on_rank_zero(lambda: datasets.Dataset.from_list(rows).save_to_disk(place))
        return datasets.load_from_disk(place)

    kind = kind or trl.DPOTrainer
    data = {name: table(own) for name, own in data.items()} if type(data) is dict else table(data)
    more = {"processing_class": tokenizer()}
    if lora:
        more["peft_config"] = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    if schedule is not None:
        kind, more["schedule"] = type("Scheduled", (d3ds.hf.ScheduleMixin, kind), {}), schedule
    models = network(), None if lora else network()
    return kind(*models, trl.DPOConfig(folder, **ARGUMENTS | args), None, data, **more)


def weights_of(trainer):
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    own = [getattr(p, "ds_tensor", p) for p in trained]
    return torch.cat([getattr(p, "_local_tensor", p).detach().ravel() for p in own]).numpy()


def positions_of(trainer):
    """A list that gets the positions of each training pass of the model and of its reference."""
    positions = []

    def count(module, given):
        if trainer.model.training:
            positions.append(given[0].numel())

    for network in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        network.get_input_embeddings().register_forward_pre_hook(count)
    return positions


def all_on_the_first_rank(layout, sizes, ranks, micro_batch_size):
    ids, none = np.arange(len(sizes)), np.arange(0)
    return [[ids[:7], none], [ids[7:8], ids[8:]]]


@isolated
def trained(folder, data, schedule, resume=None, idles=False, **keywords):
    """The weights, the logs, the positions computed, each pass's pairs and loss, and warnings."""
    trainer, passes = dpo_trainer(folder, data, schedule, **keywords), []
    backward = trainer.accelerator.backward

    def note_pairs(module, arguments, given):
        if module.training and torch.is_grad_enabled():
            passes.append([len(given["input_ids"]) // 2])

    def note_loss(loss, **more):
        passes[-1].append(loss.item() * trainer.args.gradient_accumulation_steps)
        backward(loss, **more)

    trainer.model.register_forward_pre_hook(note_pairs, with_kwargs=True)
    trainer.accelerator.backward = note_loss
    positions = positions_of(trainer)
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(Layout, "arrange", all_on_the_first_rank) if idles else nullcontext(),
    ):
        trainer.train(resume)
    return {
        "weights": weights_of(trainer),
        "positions": sum(positions),
        "logs": [line for line in trainer.state.log_history if "loss" in line],
        "passes": [each for each in passes if len(each) == 2],
        "said": [str(w.message) for w in caught if w.category is d3ds.ScheduleWarning],
    }


def shown(folder, step):
    return [json.loads(line) for line in cli("show", folder, "--step", step).splitlines()]


OPTIONS = {"loss_type": ["ipo", "apo_zero"], "loss_weights": [0.3, 2.0], "ld_alpha": 0.5}
OPTIONS |= {"max_length": 24, "truncation_mode": "keep_end"}
CASES = [
    pytest.param({}, id="ddp"),
    pytest.param({"idles": True, "lora": True, "stage": 2}, id="an idle rank, lora, zero2"),
    pytest.param({"stage": 3}, id="zero3", marks=variant),
    pytest.param({"precompute_ref_log_probs": True}, id="precomputed", marks=variant),
    pytest.param({"dataloader_num_workers": 1, **OPTIONS}, id="options", marks=variant),
]


@pytest.mark.parametrize("case", CASES)
def test_a_layout_trains_logs_and_records_as_trl_does_pair_by_pair(ranks, tmp_path, case):
    data, folder = pairs(), tmp_path / "run"
    ours = ranks[2].run(trained, folder, data, {"layout": "auto", "window": 3}, **case)
    assert ours[0]["said"] == []
    assert any(a[0] != b[0] for a, b in zip(*(each["passes"] for each in ours), strict=True))
    order = [sample for entry in ledger(folder) for sample in entry["samples"]]
    assert sorted(order) == list(range(36))

    alone = case | {"idles": False, "train_sampling_strategy": "sequential"}
    alone |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    plain = ranks[2].run(trained, tmp_path / "plain", [data[n] for n in order], None, **alone)
    for found, wanted in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found["weights"], wanted["weights"], atol=1e-5)
    for found, wanted in zip(ours[0]["logs"], plain[0]["logs"], strict=True):
        for key in ("loss", "grad_norm", "num_tokens", "rewards/margins", "logps/chosen"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-5, abs=1e-5), key
    computed, by_trl = (sum(each["positions"] for each in run) for run in (ours, plain))
    assert computed < (1 if "max_length" in case else 0.7) * by_trl  # a cut prompt is not shared

    losses = np.array([each["passes"] for each in plain])[..., 1].T.ravel()
    entries = [entry for step in (1, 2, 3) for entry in shown(folder, step)]
    assert np.ptp(losses) > 1e-2
    np.testing.assert_allclose([entry["loss"] for entry in entries], losses, rtol=1e-5, atol=1e-5)
    prompt, chosen, rejected = (text.strip() for text in data[order[0]].values())
    assert entries[0]["text"] == f"[prompt] {prompt}\n[chosen] {chosen} E\n[rejected] {rejected} E"


def test_a_layout_computes_no_padding_where_no_prompt_is_worth_sharing(ranks, tmp_path):
    data = [pair | {"prompt": words([1 + n])} for n, pair in enumerate(pairs(18, answers=[30, 90]))]
    found = ranks[1].first(trained, tmp_path, data, {"layout": "auto"})
    tokens = sum(len(text.split()) for pair in data for text in pair.values()) + 2 * len(data)
    assert found["positions"] <= 2 * tokens + 100  # the model and the reference, and its trial


@isolated
def losses_by_type(folder):
    """For each loss type: a batch's loss, its recorded terms, and each pair's loss by itself."""
    import trl

    data = pairs(6, answers=[5]) + pairs(1, answers=[9])  # `aot` sorts, and `sft` counts tokens
    trainer, found = dpo_trainer(folder, data, {}, label_smoothing=0.1), {}
    network, samples = trainer.model.train(), list(trainer.train_dataset)
    for weight in network.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    for name in [*MEANS_OVER_PAIRS, "sft", "aot", "aot_unpaired"]:
        trainer.loss_types, trainer.loss_weights = ["sigmoid", name], [0.5, 2.0]
        with trainer_loss_of(trainer).training(network, None) as terms:
            whole = trainer.compute_loss(network, trainer.data_collator(samples))
        assert type(whole) is torch.Tensor
        singles = (trainer.data_collator([sample]) for sample in samples)
        alone = [trl.DPOTrainer.compute_loss(trainer, network, one).item() for one in singles]
        found[name] = whole.item(), [each.numpy() for each in terms], alone
    return found


def test_which_loss_types_are_means_over_pairs_and_each_pairs_loss(ranks, tmp_path):
    for name, (whole, terms, alone) in ranks[1].first(losses_by_type, tmp_path).items():
        is_mean = whole == pytest.approx(np.mean(alone), rel=1e-5)
        assert is_mean == (name in MEANS_OVER_PAIRS), name
        if "aot" in name:
            assert terms == []
        else:
            np.testing.assert_allclose(terms, [alone], rtol=1e-4, err_msg=name)


def experts():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = transformers.MixtralConfig(router_aux_loss_coef=0.5, **sizes)
    return transformers.MixtralForCausalLM(config)


def not_laid_out(folder, schedule, kind=None, **keywords):
    import trl

    class Squared(trl.DPOTrainer):
        def _compute_loss(self, *arguments):
            return super()._compute_loss(*arguments) ** 2

    return trained(folder, pairs(), schedule, kind=kind and Squared, **keywords)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"loss_type": ["sigmoid", "sft"]}, "the loss_type 'sft' depends on"),
        ({"kind": "own"}, "Squared has its own _compute_loss"),
        pytest.param({"network": experts}, "the router's", marks=variant),
    ],
)
def test_another_loss_keeps_its_micro_batches(ranks, tmp_path, case, reason):
    wanted = ranks[1].first(not_laid_out, tmp_path / "none", {}, **case)
    found = ranks[1].first(not_laid_out, tmp_path / "auto", {"layout": "auto"}, **case)
    np.testing.assert_allclose(found["weights"], wanted["weights"], atol=1e-5)
    assert [reason in text for text in found["said"]] == [True]


@isolated
def probed(folder):
    schedule = {"policy": "d3", "window": 3, "sketch_dim": 200, "layout": "auto"}
    dpo_trainer(folder, pairs(), schedule).train()
    drawn = next(iter(ledger(folder)))["samples"]
    trainer = dpo_trainer(folder / "plain", pairs(), None)
    batch = trainer.data_collator([trainer.train_dataset[int(n)] for n in drawn])
    return true_sketch(trainer.model, trainer.compute_loss(trainer.model, batch), 200, seed=42)


@variant
def test_a_probe_of_unequal_micro_batches_has_the_gradient_of_the_whole(ranks, tmp_path):
    wanted = ranks[2].first(probed, tmp_path)
    store = tmp_path / "sketches.zarr"
    first = stored(store, "gradient")[0, stored(store, "order")[0, 0]]
    assert relative_error(first, wanted) < 5e-3


@isolated
def each_pair_alone(folder):
    """Train one step, and return each pair's loss and sketch at the first weights."""
    options = {"lora": True, "max_steps": 1}
    schedule = {"policy": "high_loss", "watch": True, "watch_dim": 1024, "layout": "auto"}
    dpo_trainer(folder, pairs(12), schedule | {"oversample": 2, "seed": 0}, **options).train()
    trainer = dpo_trainer(folder / "plain", pairs(12), None, **options)
    batches = (trainer.data_collator([pair]) for pair in trainer.train_dataset)
    losses = [trainer.compute_loss(trainer.model, batch) for batch in batches]
    sketches = [sketch_of(trainer.model, loss) for loss in losses]
    return np.array([loss.item() for loss in losses]), np.array(sketches)


def test_selection_by_loss_and_watch_take_a_pair_as_one_sample(ranks, tmp_path):
    losses, sketches = ranks[1].first(each_pair_alone, tmp_path)
    run = d3ds.open_run(tmp_path)
    assert set(run.ledger[0]) == set(np.argsort(losses)[6:])
    assert_close(run.watched().sketches(0), sketches[run.ledger[0]])


def test_balance_cancels_the_difference_of_the_answers():
    """That is a pair's gradient, roughly. Balancing their sum would do no better than a shuffle."""
    draw = np.random.default_rng(0)
    topics = draw.dirichlet(np.full(40, 0.1), 4)
    answers = [draw.choice(40, 30, p=topics[topic]) for topic in draw.integers(4, size=512)]
    data = [
        {"prompt_ids": [1], "chosen_ids": chosen, "rejected_ids": rejected}
        for chosen, rejected in zip(answers[::2], answers[1::2], strict=True)
    ]
    counts = np.array([np.bincount(answer, minlength=40) for answer in answers])
    gradients = counts[::2] - counts[1::2]
    gradients = gradients - gradients.mean(axis=0)
    tokens = [pair_tokens(pair, None, False) for pair in data]
    batches = list(d3ds.BalancedBatchSampler(tokens, 8, rank=0, world_size=1))
    of_a_shuffle = 8 * np.square(gradients).sum(axis=1).mean()
    assert np.square(gradients[batches].sum(axis=1)).sum(axis=1).mean() < of_a_shuffle / 3


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_only_tokens_that_survive_truncation_are_targets(mode):
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    draw = np.random.default_rng(0)
    for lengths in draw.integers(1, 12, (50, 3)):
        parts = [draw.integers(1, 99, length).tolist() for length in lengths]
        pair = dict(zip(["prompt_ids", "chosen_ids", "rejected_ids"], parts, strict=True))
        batch = DataCollatorForPreference(0, 9, mode)([pair])
        chosen, rejected = map(
            torch.masked_select, batch["input_ids"], batch["completion_mask"] > 0
        )
        found = pair_tokens(pair, 9, mode == "keep_end")
        assert found["input_ids"][found["labels"] != -100].tolist() == [*chosen, *~rejected]


def test_a_swapped_pair_is_found_and_the_run_repaired(ranks, tmp_path):
    """The repair has other ranks and another batch, so the references round otherwise."""
    data = {"a": pairs(80, seed=1), "b": pairs(40, seed=2)}
    bad = {"prompt": words([1, 2]), "chosen": words([15] * 60), "rejected": words([5] * 60)}
    data["b"][7] = bad
    schedule = {"layout": "auto", "window": 10, "seed": 3}
    options = {"precompute_ref_log_probs": True, "max_steps": 30, "optim": "adagrad"}
    options |= {"save_strategy": "steps", "save_steps": 10, "learning_rate": 0.01}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    ranks[2].run(trained, tmp_path, data, schedule, **options)
    printed = cli("spikes", tmp_path)
    worst = json.loads(printed.splitlines()[0])
    assert (worst["source"], worst["index"]) == ("b", 7)
    assert worst["text"].startswith("[prompt] 1 2\n[chosen] 15 15")
    assert worst["step"] > 10
    before = [entry["samples"] for entry in ledger(tmp_path)]

    (tmp_path / "exclude.jsonl").write_text(printed.splitlines()[0])
    data["c"] = pairs(8, seed=3)
    schedule |= {"exclude": tmp_path / "exclude.jsonl", "amend": True}
    options |= {"per_device_train_batch_size": 7, "max_steps": 23}
    resume = str(tmp_path / "checkpoint-10")
    ranks[1].run(trained, tmp_path, data, schedule, resume, **options)
    after = [entry["samples"] for entry in ledger(tmp_path)]
    assert after[:10] == before[:10]
    assert set(np.concatenate(after)) == set(range(128)) - {80 + 7}
    assert any(e.get("index") == 7 for e in shown(tmp_path / "rewound" / "1", worst["step"]))

    data["a"][50]["chosen"] += "1 "
    refusal = ranks[1].first(error_of, trained, tmp_path, data, schedule, resume, **options)
    assert "the data has changed" in refusal


def as_the_last_release(folder, *arguments, **keywords):
    """It took the references for a part of the data, and shuffled the pairs."""
    with mock.patch("d3ds.hf._knows_pairs", lambda saved: False):
        return trained(folder, *arguments, **keywords)


@variant
@pytest.mark.parametrize("first", [trained, as_the_last_release])
def test_a_resume_with_precomputed_references_is_exact(ranks, tmp_path, first):
    options = {"precompute_ref_log_probs": True, "save_strategy": "steps", "save_steps": 2}
    given = tmp_path, pairs(), {"layout": "auto", "window": 2}
    options["max_steps"] = 4
    wanted = ranks[1].first(first, *given, **options)
    found = ranks[1].first(trained, *given, str(tmp_path / "checkpoint-2"), **options)
    np.testing.assert_array_equal(found["weights"], wanted["weights"])
