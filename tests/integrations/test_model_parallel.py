"""DeepSpeed's pipeline, tensor and expert parallelism, against the unsplit model in plain torch."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import d3ds
from d3ds.order.shuffle import Shuffle
from tests.support.engines import VOCABULARY, error_of, token_dataset
from tests.support.neighbours import (
    assert_same_measurements,
    isolated,
    relative_error,
    stored,
    true_sketch,
)

BATCH, DIM = 8, 300
SETTINGS = {"window": 2, "steps": 4, "sketch_dim": DIM, "step_size": 0.3, "probe_share": 0.3}
"""A probe reads 3 samples, which no micro-batch size or number of ranks here divides."""
PAIRS = [(sample["tokens"][:-1], sample["tokens"][1:]) for sample in token_dataset()]
FUSED_MLP = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1]},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ],
}


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.float().transpose(1, 2), labels)


def loss_fn(model, batch):
    output = model(batch[0])
    return cross_entropy(getattr(output, "logits", output), batch[1])


def seeded_by_name(model, rename=lambda name: name):
    """The same weights, however the model is built."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(sum(map(ord, rename(name))))
        parameter.data.normal_(std=0.3, generator=generator)
    return model


class Stages(nn.Module):
    """The pipeline's layers in one module, under the names that PipelineModule gives them."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, 6)})
        self.layers = [nn.Linear(6, 11), nn.Tanh(), nn.Dropout(dropout), nn.Linear(11, 6)]
        for number, layer in enumerate(self.layers, 1):
            self.add_module(str(number), layer)

    def forward(self, tokens):
        embed = self.tied_modules["embed"]
        return nn.Sequential(embed, *self.layers)(tokens) @ embed.weight.T


class Experts(nn.Module):
    """Top-1 routing, written out. Given `moe`, DeepSpeed's layer does it."""

    def __init__(self, dropout=0.0, moe=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 6), nn.Linear(6, VOCABULARY)
        self.drop = nn.Dropout(dropout)
        self.moe = nn.Module() if moe is None else moe(self.expert())
        if moe is None:
            inner = self.moe.deepspeed_moe = nn.Module()
            inner.gate, inner.experts = nn.Module(), nn.Module()
            inner.gate.wg = nn.Linear(6, 4, bias=False)
            inner.experts.deepspeed_experts = nn.ModuleList(self.expert() for _ in range(4))

    @staticmethod
    def expert():
        return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))

    def forward(self, tokens):
        hidden, inner = self.drop(self.embed(tokens)), self.moe.deepspeed_moe
        if hasattr(self.moe, "ep_size"):
            return self.head(hidden + self.moe(hidden)[0])
        gate, chosen = inner.gate.wg(hidden).softmax(dim=-1).max(dim=-1, keepdim=True)
        outputs = [e(hidden) * (chosen == n) for n, e in enumerate(inner.experts.deepspeed_experts)]
        return self.head(hidden + gate * sum(outputs))


def transformer(family, dropout=0.0):
    """Llama's MLP is split unevenly. Phi-3's is fused, so a rank holds two blocks of it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 11 if family == "llama" else 12, "num_hidden_layers": 1}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    sizes |= {"resid_pdrop": dropout} if family == "phi3" else {}
    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, attention_dropout=dropout, use_cache=False, **sizes, **tokens
    )
    return AutoModelForCausalLM.from_config(config).train()


def unsplit(kind):
    builders = {"pipeline": Stages, "experts": Experts}
    return seeded_by_name(builders[kind]() if kind in builders else transformer(kind))


@dataclass(frozen=True)
class Split:
    kind: str
    ways: int
    stage: int
    precision: str = "fp32"

    def __str__(self):
        return f"{self.kind}{self.ways}-zero{self.stage}-{self.precision}"

    def model(self, dropout):
        from deepspeed.moe.layer import MoE
        from deepspeed.pipe import PipelineModule, TiedLayerSpec

        if self.kind == "pipeline":
            tied = ("embed", nn.Embedding, VOCABULARY, 6)
            head = TiedLayerSpec(*tied, forward_fn=lambda embed, hidden: hidden @ embed.weight.T)
            layers = [TiedLayerSpec(*tied), *Stages(dropout).layers, head]
            layout = {"partition_method": "uniform", "seed_layers": self.stage == 0}
            return seeded_by_name(
                PipelineModule(layers, self.ways, loss_fn=cross_entropy, **layout)
            )
        if self.kind != "experts":
            return seeded_by_name(transformer(self.kind, dropout))
        roomy = {"capacity_factor": 4, "eval_capacity_factor": 4, "use_rts": False}
        model = Experts(dropout, lambda expert: MoE(6, expert, 4, self.ways, **roomy))
        first = dist.get_rank() % self.ways * 4 // self.ways

        def rename(name):
            before, mark, after = name.partition("deepspeed_experts.")
            return f"{before}{mark}{first + int(after[0])}{after[1:]}" if mark else name

        return seeded_by_name(model, rename)

    def engine(self, dropout=0.0):
        import deepspeed
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        model = self.model(dropout)
        group = {"params": list(model.parameters()), "name": "all"}
        readers = dist.get_world_size() // (1 if self.kind == "experts" else self.ways)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": BATCH // (2 * readers),
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 400},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.precision == "bf16"},
        }
        if self.kind in ("llama", "phi3"):
            config["tensor_parallel"] = {"autotp_size": self.ways}
            config["tensor_parallel"] |= (
                {"partition_config": FUSED_MLP} if self.kind == "phi3" else {}
            )
        if self.precision == "bf16" and self.kind == "pipeline":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        groups = split_params_into_different_moe_groups_for_optimizer(group)
        return deepspeed.initialize(model=model, model_parameters=list(groups), config=config)[0]

    def attach(self, engine, **keywords):
        own = {} if self.kind == "pipeline" else {"loss_fn": loss_fn}
        return d3ds.attach(engine, PAIRS, **own, **SETTINGS | keywords)

    def train(self, engine, scheduler, until=None):
        losses = []
        for batches in scheduler.by_step():
            if self.kind == "pipeline":
                losses.append(engine.train_batch(iter(batches)).item())
            for batch in batches if self.kind != "pipeline" else ():
                losses.append((loss := loss_fn(engine, batch)).item())
                engine.backward(loss)
                engine.step()
            if scheduler.step == until:
                break
        own = [getattr(p, "ds_tensor", p).detach().float().numpy() for p in engine.parameters()]
        return losses, own


@isolated
def split_run(split, dropout=0.0, **keywords):
    engine = split.engine(dropout)
    torch.manual_seed(dist.get_rank())  # so tensor-parallel ranks' shared weights drift apart
    return split.train(engine, split.attach(engine, **keywords))


@pytest.fixture(scope="module")
def plain_store(tmp_path_factory):
    """The store of the same run on the unsplit model, in this process."""
    folder = tmp_path_factory.mktemp("unsplit")

    def run(kind, estimator):
        store, model = folder / f"{kind}-{estimator}", unsplit(kind)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        keywords = {"optimizer": optimizer, "batch_size": BATCH, "loss_fn": loss_fn} | SETTINGS
        for batch in d3ds.attach(
            model, PAIRS, store=store, estimator=estimator, shadow=True, **keywords
        ):
            loss_fn(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return store

    return run


SPLITS = [
    (2, Split("pipeline", 2, 0)),
    (4, Split("pipeline", 2, 1)),
    (4, Split("pipeline", 4, 0)),
    (2, Split("llama", 2, 0)),
    (4, Split("llama", 2, 2)),
    (4, Split("llama", 2, 3)),
    (4, Split("phi3", 2, 1)),
    (2, Split("phi3", 2, 3)),
    (4, Split("experts", 2, 0)),
    (2, Split("experts", 2, 1)),
    (4, Split("experts", 2, 2)),
]
IN_BF16 = [(4, Split("pipeline", 2, 1, "bf16")), (2, Split("llama", 2, 2, "bf16"))]


@pytest.mark.parametrize(("size", "split"), SPLITS + IN_BF16, ids=str)
def test_sketches_equal_those_of_the_unsplit_model(ranks, tmp_path, plain_store, size, split):
    ranks[size].run(split_run, split, store=tmp_path, shadow=True)
    model, ids = unsplit(split.kind), Shuffle(len(PAIRS), BATCH, 0).batches(1, 2)[0]
    batch = torch.utils.data.default_collate([PAIRS[i] for i in ids])
    error = relative_error(
        stored(tmp_path, "gradient")[0, 1], true_sketch(model, loss_fn(model, batch), DIM)
    )
    assert error < (1e-4 if split.precision == "fp32" else 4e-2)
    if split.precision == "fp32":
        names = ("gradient", "gradient_squared", "curvature", "moment_root", "advantage")
        assert_same_measurements(tmp_path, plain_store(split.kind, "hutchinson"), *names)


@pytest.mark.parametrize(("size", "split"), SPLITS + IN_BF16, ids=str)
def test_a_shadow_run_leaves_no_trace(ranks, size, split):
    shuffled = ranks[size].run(split_run, split, 0.2, policy="shuffle")
    np.testing.assert_equal(ranks[size].run(split_run, split, 0.2, shadow=True), shuffled)


EACH_KIND = [Split("pipeline", 2, 1), Split("llama", 2, 1), Split("experts", 2, 2)]


@pytest.mark.parametrize("estimator", ["secant", "lookahead", "commutator"])
@pytest.mark.parametrize("split", EACH_KIND, ids=str)
def test_the_other_estimators_agree_too(ranks, tmp_path, plain_store, split, estimator):
    """With a count, so that the ranks which read the same samples must count them once."""
    keywords = {"estimator": estimator, "shadow": True, "count_fn": count_targets}
    ranks[2].run(split_run, split, store=tmp_path, **keywords)
    wanted = plain_store(split.kind, estimator)
    assert_same_measurements(tmp_path, wanted, "gradient", "advantage", tolerance=2e-2)


def count_targets(batch):
    return batch[1].numel()


@isolated
def resumed_run(split, folder, until):
    engine = split.engine(dropout=0.2)
    torch.manual_seed(engine.data_parallel_group.rank())
    scheduler = split.attach(engine, store=folder / "store")
    if saved := d3ds.load_checkpoint(engine, folder / "checkpoints"):
        scheduler.load_state_dict(json.loads(saved["scheduler"]))
    _, weights = split.train(engine, scheduler, until)
    state = {"scheduler": json.dumps(scheduler.state_dict())}
    d3ds.save_checkpoint(engine, folder / "checkpoints", state)
    return weights


@pytest.mark.parametrize("split", EACH_KIND, ids=str)
def test_a_resume_is_exact_and_needs_the_same_ranks(ranks, tmp_path, split):
    whole = ranks[2].run(resumed_run, split, tmp_path / "whole", 4)
    ranks[2].run(resumed_run, split, tmp_path, 1)
    assert "must stay 2" in ranks[4].first(error_of, resumed_run, split, tmp_path, 4)
    np.testing.assert_equal(ranks[2].run(resumed_run, split, tmp_path, 4), whole)


@isolated
def pipeline_errors():
    split = Split("pipeline", 2, 0)
    engine = split.engine()
    return [
        error_of(split.attach, engine, policy="high_loss"),
        error_of(split.attach, engine, loss_fn=loss_fn),
        error_of(next, iter(split.attach(engine))),
    ]


def test_what_cannot_work_in_a_pipeline_is_refused_by_name(ranks):
    for selection, own_loss, loop in ranks[2].run(pipeline_errors):
        assert "'high_loss' cannot work here: a pipeline's loss" in selection
        assert "leave out loss_fn" in own_loss
        assert "scheduler.by_step()" in loop
