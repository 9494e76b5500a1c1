"""The `model:` and `train:` sections."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from d3ds.config.section import Section

LayoutName = Literal["auto", "unpadded", "grouped", "fixed"]
Checkpointing = bool | Literal["selective"]
Beta = Annotated[float, Field(ge=0, lt=1)]

LENGTH_KEYS = ("steps", "epochs", "tokens")
"""The ways to give a stage's length. Each takes the place of the others."""
_POWERS = {"k": 3, "m": 6, "b": 9, "t": 12}


def _token_count(value: Any) -> Any:
    """Parse a count such as `300B` or `1.5T`, as papers write it."""
    if not isinstance(value, str) or value.strip().isdecimal():
        return value
    found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?([kmbt])", value.strip().lower())
    if not found:
        raise ValueError(f"write a count as 1e12, 300B or 1.5T, not {value[:40]}")
    return round(Decimal(found[1]).scaleb(_POWERS[found[2]]))


TokenCount = Annotated[int, Field(gt=0, le=10**18), BeforeValidator(_token_count)]


def _step_ranges(value: Any) -> list[tuple[int, int]]:
    """Parse `7`, `100-200`, or a list of those or of pairs."""
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if len(entries) == 2 and all(isinstance(entry, int) for entry in entries):
        first, last = entries
        raise ValueError(f"write {first}-{last} for a range, or [{first}-{first}, {last}-{last}]")
    ranges = []
    for entry in entries:
        text = "-".join(map(str, entry)) if isinstance(entry, list | tuple) else str(entry)
        found = re.fullmatch(r"\s*(\d{1,18})\s*(?:[-\u2013]\s*(\d{1,18})\s*)?", text)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise ValueError(f"write steps from 1 as 7 or 100-200, not {text[:40]}")
        ranges.append((int(found[1]), int(found[2] or found[1])))
    return sorted(ranges)


class LoraConfig(Section):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: PositiveInt = 8
    """The rank of the adapters."""
    alpha: PositiveFloat = 16
    """The adapters' output is scaled by alpha / rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    targets: list[str] | None = None
    """Names of the modules to adapt, each of which must exist. Default: all linear but the head."""


class ModelConfig(Section):
    """Which model to train, where its first weights come from, and which of them train."""

    name: str | None = None
    """A hub name or a folder, to start from its weights."""
    architecture: str | None = None
    """A transformers model type, such as `llama` or `gpt2`, to start from fresh weights."""
    settings: dict[str, Any] = {}
    """Values for the model's transformers config, and `attn_implementation`."""
    checkpoint: Path | None = None
    """A run or a DeepSpeed checkpoint of this model, whose weights and optimizer to start from."""
    partitioned: bool | None = None
    """ZeRO-3: build the model already partitioned. Default: from a billion parameters on."""
    activation_checkpointing: Checkpointing | Literal["auto"] = "auto"
    """Recompute all blocks, every second one (`selective`), or as few as the GPU needs (`auto`)."""
    compile: bool = False
    """Compile each block with `torch.compile`, which needs a C compiler where you train."""
    freeze: list[str] = []
    """Parameters to leave untrained, as patterns such as `*.embed_tokens.*`."""
    lora: LoraConfig | None = None
    """Train LoRA adapters only. `{}` takes the defaults."""

    @field_validator("activation_checkpointing", mode="wrap")
    @classmethod
    def _one_of_four(cls, value: Any, parse: Any) -> Any:
        try:
            return parse(value)
        except ValueError:  # pydantic would name the first branch of the union alone
            raise ValueError("should be true, false, selective or auto") from None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.architecture is None):
            raise ValueError("give either name (trained weights) or architecture (fresh weights)")
        return self


class RampConfig(Section):
    """A batch that grows in equal increments, until it reaches `train.batch_size`."""

    start: PositiveInt
    """Sequences in the first step."""
    increment: PositiveInt | None = None
    """Sequences that each increase adds. Default: `start`."""
    steps: PositiveInt | None = None
    """Steps until the full size, shared equally among the smaller sizes. Give this or `tokens`."""
    tokens: TokenCount | None = None
    """Tokens until the full size, shared in the same way."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.steps is None) == (self.tokens is None):
            raise ValueError("give the ramp's length, as either steps or tokens")
        return self


class ContextRampConfig(Section):
    """A context that doubles until it reaches `data.seq_len`, with the same tokens in each step."""

    DEFAULT_SHARE: ClassVar[float] = 0.7

    start: int | None = Field(default=None, ge=2)
    """The fewest tokens in a row, which is `seq_len` halved. Default: `seq_len` / 256, or 8."""
    steps: PositiveInt | None = None
    """Steps until the full length, shared equally among the shorter ones. Default: 70% of all."""
    tokens: TokenCount | None = None
    """Or the tokens until the full length."""

    def shortest(self, seq_len: int) -> int:
        return self.start or max(seq_len // 256, 8)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError("give the ramp's length as either steps or tokens")
        return self


class TrainConfig(Section):
    """The length of a run or a stage, its optimizer, and how often it is saved and measured."""

    steps: PositiveInt | None = None
    """Optimizer steps. Give this, `epochs` or `tokens`."""
    epochs: PositiveFloat | None = None
    """Passes over the data, rounded up to a whole step."""
    tokens: TokenCount | None = None
    """Tokens to train on, such as `1e12` or `300B`, rounded up to a whole step."""
    batch_size: PositiveInt = 32
    """Sequences per optimizer step, over all ranks."""
    batch_ramp: RampConfig | None = None
    """Start with a smaller batch, as in `{start: 128, tokens: 4B}`."""
    context_ramp: ContextRampConfig | None = None
    """From fresh weights: start with short rows of text. `{}` takes the defaults."""
    micro_batch_size: PositiveInt | None = None
    """Sequences per pass on one rank. Default: as many as fit the GPU, and up to 8 on a CPU."""
    micro_batch_tokens: PositiveInt | None = None
    """The most token positions in one pass on one rank. A step then takes the passes it needs."""
    layout: LayoutName | None = None
    """How a step is divided among ranks and passes. Default: `auto`, which shares prefixes."""
    context_parallel: PositiveInt = 1
    """The ranks that share each sequence. They take a micro-batch together, as one rank would."""
    optimizer: Literal["adamw", "muon"] | None = None
    """`muon` trains linear layers, and AdamW the rest. Default: the JSON's type, or `adamw`."""
    lr: PositiveFloat = 3e-4
    """The peak learning rate. For trained weights the default is 2e-5, or 2e-4 with LoRA."""
    muon_lr: PositiveFloat = 0.02
    """The peak learning rate of the matrices that Muon trains. For trained weights: 2e-4."""
    lr_schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """What follows the warm-up. `wsd` stays level, then falls linearly."""
    warmup_steps: NonNegativeInt | None = None
    """Steps of linear warm-up. Default: 5% of the steps, at most 2,000."""
    decay_steps: PositiveInt | None = None
    """`wsd`: the length of the final fall. Default: 20% of the steps."""
    min_lr_ratio: float = Field(default=0.1, ge=0, le=1)
    """The final learning rate, as a share of the peak."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. Biases, gains and decay rates take none."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off, and is the default with Muon."""
    skip_steps: Annotated[list[tuple[int, int]], BeforeValidator(_step_ranges)] = []
    """Steps of the run that use up their batch and make no update, as in `[7, 100-200]`."""
    skip_outliers: PositiveFloat | None = None
    """Skip a step whose loss or gradient norm is this many deviations above the last 128: try 6."""
    reweight: Literal["linupper", "quadratic", "extremes"] | None = None
    """Dynamic Loss: after the warm-up, weight a batch's samples by their loss."""
    reweight_temperature: PositiveFloat = 0.4
    """The temperature of those weights' softmax (r)."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it in hardware, else fp32."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the weights, the shuffle, dropout and the sketches."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints; the last step gets one too. Default: 500, or fewer if short."""
    keep_checkpoints: PositiveInt | None = None
    """Keep this many of the latest. Default: the latest two, and four at doubling distances."""
    checkpoint_in_background: bool = True
    """Write checkpoints from a copy in host memory, while training goes on."""
    eval_every: PositiveInt | None = None
    """Steps between validations. Default: only at the end of each stage."""
    eval_samples: PositiveInt | None = None
    """Validate on at most this many evenly spaced samples per source. Default: all."""
    log_every: PositiveInt = 10
    """Steps between progress lines, where there is no terminal for a bar."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if sum(getattr(self, key) is not None for key in LENGTH_KEYS) != 1:
            raise ValueError("give one of train.steps, train.epochs and train.tokens")
        return self


# One optimizer and one model serve every stage, so a stage cannot change these.
WHOLE_RUN_KEYS = (
    "context_parallel",
    "optimizer",
    "weight_decay",
    "betas",
    "clip",
    "precision",
    "seed",
    "keep_checkpoints",
)
