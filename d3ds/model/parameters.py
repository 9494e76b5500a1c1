"""Which parameters are decayed, which go to Muon, and how a checkpoint records that."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from d3ds.backends.shapes import shapes_of
from d3ds.config.train import ModelConfig
from d3ds.run.manifest import read_manifest
from d3ds.store.log import DamageError

# These are transformers' and peft's names for weight matrices, filters and embeddings.
_WEIGHT = re.compile(r"(weight|proj|fn|\.[qkvorw]\d?|lora_embedding_[AB]\.\w+)$")


@dataclass(frozen=True)
class Choices:
    """The parameter groups and trained token rows that a run chose at its start.

    Optimizer state is stored by position, so a resumed run takes these from its checkpoint.
    """

    undecayed: list[str] = field(default_factory=list)
    """The parameters with several axes that take no weight decay. Vectors never do."""
    not_for_muon: list[str] = field(default_factory=list)
    """The parameters that Muon leaves to AdamW, besides vectors, embeddings and the head."""
    token_rows: list[int] = field(default_factory=list)
    """The rows of the embedding and the head that are trained beside LoRA's adapters."""
    unused_settings: list[str] = field(default_factory=list)
    """The keys of `model.settings` that had no effect when the run began."""

    @classmethod
    def recorded(cls, *checkpoints: Path) -> "Choices":
        """Read them from the first undamaged manifest. Formats before 3 recorded none."""
        for checkpoint in checkpoints:
            with suppress(DamageError):
                saved = read_manifest(checkpoint)["layout"].get("choices")
                return cls(**saved) if saved else cls(unused_settings=["rope_theta"])
        return cls()

    @classmethod
    def of(cls, network: Any, uses_muon: bool, token_rows: list[int]) -> "Choices":
        kinds = dict(_kinds(network))
        undecayed = [name for name, kind in kinds.items() if kind == "other"]
        not_for_muon = [name for name, kind in kinds.items() if kind != "matrix" and uses_muon]
        return cls(undecayed, not_for_muon, token_rows)

    def in_effect(self, model: ModelConfig) -> ModelConfig:
        """Return `model` without the settings that this run has never applied."""
        kept = {k: v for k, v in model.settings.items() if k not in self.unused_settings}
        return model.model_copy(update={"settings": kept}) if model.name else model

    def groups(self, network: Any) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups."""
        shapes, undecayed = shapes_of(network), set(self.undecayed)
        groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                groups[len(shapes[name]) < 2 or name in undecayed]["params"].append(parameter)
        return [group for group in groups if group["params"]]


def _kinds(network: Any) -> Iterator[tuple[str, str]]:
    """Classify each trained parameter with several axes as `matrix`, `filter` or `other`.

    `other` covers stacked gains, biases and decay rates, trained token rows, and vision and audio
    towers, which get no gradient from text and which weight decay would wear away.
    """
    shapes, unused = shapes_of(network), _tower_parameters(network)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and len(shapes[name]) > 1:
            owner = type(network.get_submodule(name.rpartition(".")[0])).__name__
            if parameter in unused or owner.endswith("Norm") or not _WEIGHT.search(name):
                yield name, "other"
            else:  # GPT-2's Conv1D is a linear layer
                yield name, "filter" if "Conv" in owner and owner != "Conv1D" else "matrix"


def _tower_parameters(network: Any) -> set[torch.Tensor]:
    if network.config.get_text_config() is network.config:  # any towers are inside the decoder
        return {p for name, p in network.named_parameters() if re.search("audio|image_", name)}
    text = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    return set(network.parameters()) - text
