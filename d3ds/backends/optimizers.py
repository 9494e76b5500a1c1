"""A view of several optimizers as one, and tests for Adam's second moment."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch

from d3ds.errors import D3dsError

_AND = " and "


class Optimizers:
    """Joins the optimizers that a loop steps together, such as Muon and AdamW."""

    def __init__(self, given: Any) -> None:
        self.members = list(given) if isinstance(given, list | tuple) and given else [given]
        for member in self.members:
            if not isinstance(member, torch.optim.Optimizer):
                raise D3dsError(
                    "attach: optimizer should be torch's, or a list of them, "
                    f"not a {type(member).__name__}"
                )

    @property
    def name(self) -> str:
        return _AND.join(type(member).__name__ for member in self.members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> Mapping[torch.Tensor, Any]:
        # The states are copied, since a lookup in an optimizer's defaultdict would add an entry.
        return ChainMap(*(dict(member.state) for member in self.members))

    @property
    def defaults(self) -> dict[str, Any]:
        return {"lr": max(member.defaults.get("lr") or 0 for member in self.members)}


def is_muon(name: str) -> bool:
    """Tell whether the named optimizer uses Muon for some weights, as `MuonWithAuxAdam` does."""
    return "muon" in name.lower()


def is_adam(name: str) -> bool:
    """Tell whether the named optimizer keeps a readable second moment for all of its weights."""
    return all(
        ("adam" in part or "lamb" in part)
        and not (is_muon(part) or "adamax" in part or "8bit" in part)
        for part in name.lower().split(_AND)
    )


def is_partly_adam(name: str, groups: list[dict[str, Any]]) -> bool:
    """Tell whether Adam trains only some weights. It reads the settings, so all ranks agree."""
    by_name = {is_adam(part) for part in name.split(_AND)}
    by_group = {"betas" in group and not group.get("use_muon") for group in groups}
    return len(by_name) > 1 or len(by_group) > 1
