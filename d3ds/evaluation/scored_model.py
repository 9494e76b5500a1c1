"""The model to score: a run, a ZeRO checkpoint, or any causal model of transformers."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from d3ds.backends.shapes import check_shapes
from d3ds.config.loading import load_config
from d3ds.config.run import RunConfig
from d3ds.config.train import ModelConfig
from d3ds.data.tokens.tokenizer import Tokenizer, load_tokenizer
from d3ds.devices import check_gpus, has_native_bf16
from d3ds.errors import D3dsError
from d3ds.model.build import build_model, for_cpu, load_architecture
from d3ds.model.checkpoint import SourceCheckpoint
from d3ds.model.parameters import Choices
from d3ds.model.weights import load_trained
from d3ds.run import manifest
from d3ds.run.rewind import REWOUND
from d3ds.store.arrays import read_json


@dataclass(frozen=True)
class ScoredModel:
    """The model to score. Its weights are found at once, and loaded when first needed."""

    name: str
    """The hub name or transformers folder of the model, or of a checkpoint's architecture."""
    tokenizer_name: str
    checkpoint: SourceCheckpoint | None = None
    run: Path | None = None
    config: RunConfig | None = None
    step: int | None = None
    """The step of `run` at which these weights were saved."""
    merges_adapters: bool = True

    @classmethod
    def find(
        cls, name: str, base: str | None = None, tokenizer: str | None = None
    ) -> "ScoredModel":
        path = manifest.locate(Path(name).expanduser(), "MODEL")
        if not path.exists():
            if path.is_absolute() or name.startswith(".") or name.count("/") > 1:
                raise D3dsError(f"{name}: there is no such folder")
            return cls(name, tokenizer or name)
        near = [path, *list(path.resolve().parents)[:2]]
        run = next((folder for folder in near if (folder / "run.json").is_file()), None)
        if run is not None:
            return cls._in_run(run, path, tokenizer)
        if (path / "config.json").is_file() and base is None:
            return cls(str(path), tokenizer or str(path))
        checkpoint = SourceCheckpoint.find(path, key="MODEL")
        if base is None:
            raise D3dsError(f"{name} is a ZeRO checkpoint; name its architecture with --base")
        return cls(base, tokenizer or base, checkpoint)

    @classmethod
    def _in_run(cls, run: Path, path: Path, tokenizer: str | None) -> "ScoredModel":
        """A finished run stands for its exported model, and any other for its latest checkpoint."""
        config = load_config(run / "config.yaml")
        model, summary = run / "model", run / "summary.json"
        if summary.is_file() and path.resolve() in (run.resolve(), model.resolve()):
            steps = read_json(summary)["steps"]
            return cls(str(model), tokenizer or str(model), None, run, config, steps)
        if (path / "config.json").is_file():
            return cls(str(path), tokenizer or str(path))
        checkpoint = SourceCheckpoint.find(path, key="MODEL")
        default = config.tokenizer_name
        step = manifest.checkpoint_step(checkpoint.checkpoint)
        is_set_aside = REWOUND in (path.resolve().parent.name, run.resolve().parent.name)
        records_in = None if is_set_aside else run  # those scores are not the run's
        return cls(str(run), tokenizer or default, checkpoint, records_in, config, step)

    @property
    def seq_len(self) -> int | None:
        return self.config.phases[-1].data.seq_len if self.config else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_name)

    @cached_property
    def network(self) -> Any:
        """The model, in bf16 on a GPU that has it, and otherwise in fp32."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        check_gpus()
        dtype = torch.bfloat16 if has_native_bf16() else torch.float32
        if self.checkpoint is not None:
            network = self._from_checkpoint(self.checkpoint)
            for parameter in network.parameters():  # not the buffers, which rotary angles are in
                parameter.data = parameter.data.to(dtype)
        else:
            network = load_trained(self.name, dtype=dtype)
        return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    def _from_checkpoint(self, checkpoint: SourceCheckpoint) -> Any:
        model = self.config.model if self.config else ModelConfig(name=self.name)
        longest = max(p.data.seq_len for p in self.config.phases) if self.config else 0
        choices = Choices.recorded(checkpoint.checkpoint)
        architecture = load_architecture(choices.in_effect(model), self.tokenizer, longest)
        fresh = model.model_copy(update={"name": None, "activation_checkpointing": False})
        network = build_model(fresh, for_cpu(architecture), token_rows=choices.token_rows)
        with redirect_stdout(sys.stderr):  # DeepSpeed prints as it is imported, and as it merges
            checkpoint.check(network)
            weights = checkpoint.weights()
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        check_shapes(f"{checkpoint.key}: {checkpoint.checkpoint}", shapes, network)
        network.load_state_dict(weights, strict=False)
        return network.merge_and_unload() if model.lora and self.merges_adapters else network
