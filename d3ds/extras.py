"""Packages that only some users need, and the extras that install them."""

from importlib.util import find_spec

from d3ds.errors import D3dsError

EXTRAS = {
    "accelerate": "hf",
    "aiohttp": "https",
    "datasets": "datasets",
    "gcsfs": "gs",
    "huggingface_hub": "datasets",
    "lightgbm": "mix",
    "lm_eval": "eval",
    "math_verify": "eval",
    "peft": "lora",
    "pyarrow": "parquet",
    "s3fs": "s3",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
}


class MissingExtraError(D3dsError, ImportError):
    pass


def require(package: str, needed_by: str) -> None:
    if find_spec(package) is None:
        raise MissingExtraError(
            f"{needed_by} needs {package}, from d3ds's extra '{EXTRAS[package]}'. "
            f"In d3ds's folder, run: pip install -e '.[{EXTRAS[package]}]'"
        )
