"""Another run's DeepSpeed checkpoint, as `model.checkpoint` and `d3ds eval` read it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from d3ds.backends.shapes import check_shapes
from d3ds.data.digest import digest_of, sampled_hash
from d3ds.errors import D3dsError
from d3ds.run import manifest
from d3ds.store.log import DamageError


def refuse_as_name(name: str) -> None:
    """Refuse a run or a DeepSpeed checkpoint as `model.name`, which transformers cannot read."""
    path = manifest.locate(Path(name), "model.name")
    if (path / manifest.MANIFEST).is_file() and manifest.checkpoints_in(path.parent):
        raise D3dsError(
            f"model.name: {path} is a checkpoint. Give it as model.checkpoint, beside the "
            "model section of its run"
        )
    if (path / "run.json").is_file():
        raise D3dsError(f"model.name: {path} is a run. Once it ends, its model is {path / 'model'}")


@dataclass(frozen=True)
class SourceCheckpoint:
    """A checkpoint to take weights from. Its pickles are opened only once all checksums match."""

    checkpoint: Path
    key: str
    """The config key or argument that named it, for messages."""

    @classmethod
    def find(cls, path: Path, key: str = "model.checkpoint") -> "SourceCheckpoint":
        """Find the latest checkpoint in `path`: a checkpoint, a folder of them, or a run."""
        path = manifest.locate(path, key)
        folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
        if (folder / "latest").is_file():
            folder /= (folder / "latest").read_text().strip()
        folder = next(iter(manifest.checkpoints_in(folder)), folder)
        if not any(folder.glob("*model_states.pt")) and not (folder / manifest.MANIFEST).exists():
            cause = "" if path.exists() else ": there is no such folder"
            raise D3dsError(f"{key}: {path} holds no DeepSpeed checkpoint{cause}")
        return cls(folder, key)

    def fingerprint(self) -> str:
        return digest_of([sampled_hash(path) for path in sorted(self.checkpoint.glob("*.pt"))[:4]])

    def check(self, skeleton: torch.nn.Module) -> None:
        """Refuse a damaged checkpoint, or one whose manifest lists another model's shapes."""
        if shapes := self._verified.get("shapes"):
            check_shapes(f"{self.key}: {self.checkpoint}", shapes, skeleton)

    def keeps_optimizer(self, zero_stage: int, precision: str) -> bool:
        """Whether its optimizer state fits. Only d3ds's own checkpoints record their layout."""
        if not self._is_own:
            return False
        layout = manifest.read_manifest(self.checkpoint)["layout"]
        return (layout["zero_stage"], layout["precision"]) == (zero_stage, precision)

    def weights(self) -> dict[str, torch.Tensor]:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        from d3ds.backends.deepspeed.saving import literal_path, read_model_state

        _ = self._verified  # before any pickle is opened
        folder = self.checkpoint.absolute()
        if not any(folder.glob("*zero_pp_rank*optim_states.pt")):
            return dict(read_model_state(folder)["module"])
        try:
            with literal_path(folder):
                return dict(get_fp32_state_dict_from_zero_checkpoint(folder.parent, folder.name))
        except (OSError, ValueError) as error:  # such as a rank's file that is missing
            raise D3dsError(f"{self.key}: cannot read {self.checkpoint}: {error}") from None

    @property
    def run(self) -> Path | None:
        """The run that it lies in, if any."""
        run = self.checkpoint.resolve().parent.parent
        is_in_run = (run / "run.json").is_file() and self.checkpoint.name.startswith("step-")
        return run if is_in_run else None

    @property
    def _is_own(self) -> bool:
        """Whether d3ds wrote it. One inside a run counts even if its manifest is lost."""
        return self.run is not None or (self.checkpoint / manifest.MANIFEST).exists()

    @cached_property
    def _verified(self) -> dict[str, Any]:
        """Verify every file, and return the manifest. Another trainer's checkpoint has none."""
        try:
            with ThreadPoolExecutor() as pool:
                if not self._is_own:
                    list(pool.map(manifest.verify_archive, self.checkpoint.glob("[!.]*_states.pt")))
                    return {}
                listed = manifest.read_manifest(self.checkpoint)
                manifest.verify_names(self.checkpoint, listed)
                verify = partial(manifest.verify_file, self.checkpoint, listed)
                list(pool.map(verify, listed["files"]))
                return listed
        except DamageError as damage:
            raise D3dsError(
                f"{self.key}: {self.checkpoint} is damaged: {damage}. "
                "Copy it again, or name another checkpoint."
            ) from None
