"""Which entry point takes which key, for the error when a key is given to another."""

import difflib

from d3ds.config.run import RunConfig
from d3ds.config.section import Section, unknown_key_hint

TRAINER_KEYWORDS = (
    *("store", "seed", "mix", "order", "exclude", "batch_ramp", "context_ramp", "layout"),
    *("lengths", "tokens_fn", "sample_loss_fn", "target", "data_group"),
)
"""The keywords of `attach` that Trainer's `schedule` takes too."""
TRAINER_SETS = {
    "steps": "max_steps",
    "batch_size": "per_device_train_batch_size and gradient_accumulation_steps",
    "micro_batch_size": "per_device_train_batch_size",
    "micro_batch_tokens": "per_device_train_batch_size",
    "collate_fn": "data_collator",
    "tokenizer": "processing_class",
    "loss_fn": "compute_loss",
    "count_fn": "the batch's labels",
    "optimizer": "optim",
    "grad_scaler": "fp16",
    "num_workers": "dataloader_num_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "pin_memory": "dataloader_pin_memory",
}
"""The other keywords of `attach`, and what Trainer has in their place."""
_SAME_JOB = {
    "store": "a config has `output`",
    "output": "d3ds.attach and Trainer's schedule have `store`",
    "schedule": "d3ds.attach and the samplers take its keys as keywords",
}


def misplaced_key_hint(key: str, known: list[str]) -> str:
    """Say where `key` belongs, or else which of the `known` keys may be meant."""
    homes = []
    if paths := [path for path in _config_keys() if path.rpartition(".")[2] == key]:
        homes.append(f"a config file takes it as `{'` or `'.join(paths)}`")
    if key == "amend":
        homes.append("load_state_dict and Trainer's schedule take it, and `d3ds train` has --amend")
    elif key in TRAINER_KEYWORDS:
        homes.append("d3ds.attach and Trainer's schedule take it as a keyword")
    elif key in TRAINER_SETS:
        homes.append(f"d3ds.attach takes it as a keyword, and Trainer has {TRAINER_SETS[key]}")
    if not homes:
        return unknown_key_hint(key, known)
    if key in _SAME_JOB:
        homes.append(_SAME_JOB[key])
    typos = difflib.get_close_matches(key, known, n=1, cutoff=0.85)
    return "".join(f"did you mean '{typo}'? Else " for typo in typos) + "; ".join(homes)


def _config_keys() -> list[str]:
    keys = list(RunConfig.model_fields)
    for name, field in RunConfig.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += [f"{name}.{key}" for key in field.annotation.model_fields]
    return keys
