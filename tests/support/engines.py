"""A small model with everything that makes sharding awkward, and engines around it."""

import logging
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import d3ds
from d3ds.backends.deepspeed.state import whole_state_dict

VOCABULARY, WIDTH = 23, 13


class Awkward(nn.Module):
    """Odd sizes, tied and frozen weights, dropout, and a parameter smaller than the world."""

    def __init__(self, recompute=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.recompute = recompute
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.block = nn.Sequential(
            nn.Linear(WIDTH, 37), nn.Tanh(), nn.Dropout(0.2), nn.Linear(37, WIDTH)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.temperature = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens):
        hidden = self.frozen(self.embed(tokens[:, :-1]))
        change = checkpoint(self.block, hidden, use_reentrant=True) if self.recompute else None
        hidden = hidden + (self.block(hidden) if change is None else change)
        logits = self.head(self.norm(hidden)) * self.temperature
        return nn.functional.cross_entropy(logits.float().transpose(1, 2), tokens[:, 1:])


def token_dataset(size=60, seed=0):
    tokens = torch.randint(VOCABULARY, (size, 9), generator=torch.Generator().manual_seed(seed))
    return [{"tokens": row} for row in tokens]


def adamw(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in trainable if p.ndim == 1], "weight_decay": 0.0, "lr": 0.02},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


@dataclass(frozen=True)
class Setup:
    stage: int
    precision: str = "fp32"
    micro: int = 1
    batch: int = 6
    recompute: bool = False
    zero: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)

    def __str__(self):
        extras = [*self.zero, *self.more, *["recompute"] * self.recompute]
        return "-".join([f"zero{self.stage}", self.precision, f"micro{self.micro}", *extras])

    def engine(self, model=None, optimizer=adamw):
        import deepspeed

        model = Awkward(self.recompute) if model is None else model
        zero = {"reduce_bucket_size": 400, "stage3_param_persistence_threshold": 20}
        config = {
            "train_batch_size": self.batch,
            "train_micro_batch_size_per_gpu": self.micro,
            "zero_optimization": {"stage": self.stage, **zero, **self.zero},
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 12},
            **self.more,
        }
        return deepspeed.initialize(model=model, optimizer=optimizer(model), config=config)[0]


def train(engine, scheduler, until=None):
    """A user's loop. Returns this rank's losses."""
    losses = []
    for batch in scheduler:
        loss = engine(**batch)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if scheduler.step == until:
            break
    return losses


def weights_of(engine):
    return {name: value.float().numpy() for name, value in whole_state_dict(engine).items()}


def scheduled_run(setup, store=None, dropout=True, size=60, **keywords):
    """Train the awkward model through `attach`. Returns this rank's losses, and the weights."""
    engine = setup.engine()
    engine.module.block[2].p *= dropout
    torch.manual_seed(100 + dist.get_rank())
    scheduler = d3ds.attach(engine, token_dataset(size), store=store, **keywords)
    return train(engine, scheduler), weights_of(engine)


def error_of(function, *arguments, **keywords):
    """The message of the D3dsError that the call raises, or None."""
    try:
        function(*arguments, **keywords)
    except d3ds.D3dsError as error:
        return str(error)
    return None


@contextmanager
def logged_messages():
    messages, logger = [], logging.getLogger("d3ds")
    handler, level = logging.Handler(), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP32_SUMS = {
    "data_types": {"grad_accum_dtype": "fp32"},
    "communication_data_type": "fp32",
    "bf16": {"enabled": True, "immediate_grad_update": True},
}
"""As `d3ds train` sets bf16 up."""
SETUPS = [
    *(Setup(stage, precision) for stage in range(4) for precision in ("fp32", "bf16", "fp16")),
    *(Setup(stage, micro=3) for stage in range(4)),
    *(Setup(stage, zero=OFFLOAD) for stage in (1, 2, 3)),
    *(Setup(stage, "bf16", more=FP32_SUMS) for stage in (1, 2, 3)),
    Setup(1, "bf16", more={"data_types": FP32_SUMS["data_types"]}),
    *(Setup(stage, recompute=True) for stage in (2, 3)),
    Setup(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}),
    Setup(3, zero={"sub_group_size": 200}),
    Setup(2, zero={"round_robin_gradients": True}),
    Setup(2, zero={"parameter_alignment": True}),
    Setup(2, zero={"contiguous_gradients": False, "overlap_comm": True}),
]
"""Every kind of engine that d3ds supports. Each fits 1 and 2 ranks; those with micro=1 fit 3."""
