"""`model.checkpoint`: starting a new run from another run's DeepSpeed checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from d3ds.data.digest import digest_of, sampled_hash
from d3ds.errors import D3dsError
from d3ds.store import manifest


@dataclass(frozen=True)
class Start:
    checkpoint: Path
    key: str
    """What messages call it."""

    @classmethod
    def find(cls, path: Path, key: str = "model.checkpoint") -> "Start":
        """`path` is a checkpoint, a folder of them, or a run. Of several, the latest counts."""
        folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
        if (folder / "latest").is_file():
            folder /= (folder / "latest").read_text().strip()
        folder = next(iter(manifest.checkpoints_in(folder)), folder)
        if not any(folder.glob("*model_states.pt")):
            raise D3dsError(f"{key}: {path} holds no DeepSpeed checkpoint")
        return cls(folder, key)

    def fingerprint(self) -> str:
        return digest_of([sampled_hash(path) for path in sorted(self.checkpoint.glob("*.pt"))[:4]])

    def check(self, skeleton: torch.nn.Module) -> None:
        state = self._model_state()
        saved = {name: tuple(tensor.shape) for name, tensor in (state["module"] or {}).items()}
        for shapes in [*(state.get("param_shapes") or ()), state.get("frozen_param_shapes") or {}]:
            saved |= {name: tuple(shape) for name, shape in shapes.items()}
        for name, parameter in skeleton.named_parameters():
            if saved.get(name) != tuple(parameter.shape):
                raise D3dsError(
                    f"{self.key}: {self.checkpoint} is of another model: {name} should have the "
                    f"shape {tuple(parameter.shape)}, and has {saved.get(name)}"
                )

    def keeps_optimizer(self, zero_stage: int, precision: str) -> bool:
        """Only of d3ds's own checkpoints is it known how the optimizer's groups were laid out."""
        if not (self.checkpoint / manifest.MANIFEST).exists():
            return False
        layout = manifest.read_manifest(self.checkpoint)["layout"]
        return (layout["zero_stage"], layout["precision"]) == (zero_stage, precision)

    def weights(self) -> dict[str, torch.Tensor]:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        if not any(self.checkpoint.glob("*zero_pp_rank*optim_states.pt")):
            return dict(self._model_state()["module"])
        return dict(
            get_fp32_state_dict_from_zero_checkpoint(self.checkpoint.parent, self.checkpoint.name)
        )

    def _model_state(self) -> Any:
        path = min(self.checkpoint.glob("*model_states.pt"))
        try:
            return torch.load(path, map_location="cpu", weights_only=False, mmap=True)
        except (OSError, RuntimeError) as error:
            raise D3dsError(
                f"{self.key}: cannot read {path}: {str(error).splitlines()[0]}"
            ) from None
