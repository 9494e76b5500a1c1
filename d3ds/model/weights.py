"""Loading pretrained weights strictly: transformers alone would initialise missing ones anew."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig, load_state_dict
from transformers.utils import cached_file

from d3ds.errors import D3dsError
from d3ds.files import read_users_json
from d3ds.model.errors import reraising

# DistributedDataParallel and torch.compile add these prefixes to the names of parameters.
_UNWRAPPED = {r"^module\.": "", r"_orig_mod\.": ""}
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def download(name: str, commit: str | None = None) -> Path:
    """Fetch what `from_pretrained` needs of a hub model. Return its folder, named by the commit.

    At a given commit, what the cache has seen takes no request, not even an absent file.
    """

    def fetch(file: str, needed: bool = False) -> str | None:
        options = {"revision": commit, "_raise_exceptions_for_missing_entries": needed}
        return cached_file(name, file, **options)

    with reraising(f"model.name: cannot load {name}"):
        folder = Path(str(fetch("config.json", needed=True))).parent
        commit = folder.name
        fetch("generation_config.json")
        named = read_users_json(folder / "config.json").get("transformers_weights")
        for weights in [named.removesuffix(".index.json")] if named else _WEIGHTS:
            if fetch(weights):
                break
            if index := fetch(f"{weights}.index.json"):
                for shard in sorted(set(read_users_json(Path(index))["weight_map"].values())):
                    fetch(shard, needed=True)
                break
    return folder


def load_trained(name: str, *, strict: bool = True, **keywords: Any) -> Any:
    """Call `from_pretrained`. If `strict`, refuse missing, misshapen and dropped weights."""
    with reraising(f"cannot load {name}"):
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, key_mapping=_UNWRAPPED, output_loading_info=True, **keywords
        )
    if strict:
        _require_whole(name, network, report)
    return network


def check_weights(name: str, saved: dict[str, torch.Tensor], skeleton: Any) -> None:
    """Raise what `load_trained` would, using only tensors on the meta device."""
    renamings = get_model_conversion_mapping(skeleton, _UNWRAPPED)
    options = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=renamings)
    transformers.logging.disable_progress_bar()
    report, _ = convert_and_load_state_dict_in_model(skeleton, saved, options)
    skeleton.mark_tied_weights_as_initialized(report)
    skeleton.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    skeleton._adjust_missing_and_unexpected_keys(report)
    _require_whole(name, skeleton, report.to_dict())


def read_headers(folder: Path) -> dict[str, torch.Tensor]:
    """Read the names and shapes of the weights in `folder`, as tensors on the meta device."""
    for name in _WEIGHTS:
        files = set(folder.glob(name))
        if not files and (index := folder / f"{name}.index.json").is_file():
            files = {folder / shard for shard in read_users_json(index)["weight_map"].values()}
        if files:
            break
    saved: dict[str, torch.Tensor] = {}
    for path in sorted(files):
        with reraising(f"model.name: cannot read {path}"):
            saved |= load_state_dict(path, map_location="meta")
    return saved


def _require_whole(name: str, network: Any, report: dict[str, Any]) -> None:
    advice = "Check model.settings and the model's config.json"
    for key, found, needed in sorted(report["mismatched_keys"]):
        raise D3dsError(
            f"{name} holds {key} in the shape {tuple(found)}, and the model needs "
            f"{tuple(needed)}. {advice}."
        )
    missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    if missing:
        others = f", and holds others, such as {unused[0]}" if unused else ""
        raise D3dsError(
            f"{name} lacks {len(missing)} of the model's {len(network.state_dict())} tensors, "
            f"such as {missing[0]}{others}. {advice}, or save the whole model again."
        )
    # Whole modules may be left out, such as a vision tower or a value head. A part of one may not.
    linear = {
        path for path, module in network.named_modules() if isinstance(module, torch.nn.Linear)
    }
    for key in unused:
        if key.rpartition(".")[0] in linear:
            raise D3dsError(f"{name} holds {key}, which the model would drop. {advice}.")
