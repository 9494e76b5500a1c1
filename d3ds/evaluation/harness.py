"""Tasks through lm-evaluation-harness: its prompts, its scoring and its standard errors."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.tasks._yaml_loader import load_yaml

from d3ds.data.remote.url import DataPath
from d3ds.errors import D3dsError
from d3ds.evaluation.items import read_items
from d3ds.evaluation.request import Scoring
from d3ds.evaluation.sandbox import runs_to_the_end

_DEFINITIONS = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "copa": "super_glue/copa/default.yaml",
    "gsm8k": "gsm8k/gsm8k.yaml",
    "math": "minerva_math/minerva_math_algebra.yaml",
    "humaneval": "humaneval/humaneval.yaml",
}
"""The tasks are loaded by path, since the harness takes long to index all of its own."""
_MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
_SHOTS_SEED = 1234  # the harness's default
_NEW_TOKENS = 256  # likewise
_SUFFIXES = {"flexible-extract": "_flexible"}


def harness_model(network: Any, tokenizer: Any, batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    return HFLM(network, tokenizer=tokenizer, batch_size=batch_size)


def score_task(model: Any, name: str, file: DataPath | None, scoring: Scoring) -> dict[str, Any]:
    """Score `model`, from `harness_model`, on one task. `acc` repeats the task's first metric."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    task = _load(name, file, scoring, getattr(model, "max_length", None))
    with redirect_stdout(sys.stderr):
        outcome = evaluate(
            model,
            {"tasks": {name: task}},
            limit=scoring.limit,
            log_samples=False,
            apply_chat_template=scoring.chat_template,
            fewshot_as_multiturn=scoring.chat_template,
            confirm_run_unsafe_code=scoring.run_generated_code,
        )
    scores: dict[str, Any] = {}
    found = outcome["results"][name]
    for key in found:
        metric, comma, extraction = key.partition(",")
        if comma and not metric.endswith("_stderr"):
            label = metric + _SUFFIXES.get(extraction, "")
            error = found[f"{metric}_stderr,{extraction}"]
            scores[label] = float(found[key])
            scores[f"{label}_stderr"] = None if isinstance(error, str) else float(error)
    first = next(iter(scores))
    counts = {"items": outcome["n-samples"][name]["effective"], "shots": task.config.num_fewshot}
    return {"acc": scores[first], "acc_stderr": scores[f"{first}_stderr"]} | scores | counts


def _load(name: str, file: DataPath | None, scoring: Scoring, positions: int | None) -> Any:
    path = Path(lm_eval.tasks.__file__).parent / _DEFINITIONS[name]
    config = load_yaml(path, resolve_func=name != "humaneval") | {"task": name}
    if name == "humaneval":  # whose own functions fetch a program from the hub, to run the code
        metric = {"metric": "pass@1", "aggregation": "mean", "higher_is_better": True}
        config |= {"metric_list": [metric], "filter_list": None, "process_results": _run_tests}
    config["num_fewshot"] = config.get("num_fewshot", 0) if scoring.shots is None else scoring.shots
    if "generation_kwargs" in config:
        _limit_generation(config["generation_kwargs"], scoring.max_new_tokens, positions)
    if file is not None:
        _use_items(config, read_items(name, file), file)
    elif name == "math":
        config |= {"custom_dataset": _all_of_math(config["dataset_path"]), "training_split": None}
    if name == "math" and config["num_fewshot"] > 4:
        raise D3dsError("--shots: the task math has 4 worked examples")
    try:
        task = ConfigurableTask(config=config)
    except Exception as error:  # the hub and `datasets` share no narrower class
        if file is not None:
            raise
        raise D3dsError(
            f"--task {name}: cannot load {config['dataset_path']} from the hub "
            f"({' '.join(str(error).split())[:200]}). A local file works too: --task {name}=FILE"
        ) from error
    task.set_fewshot_seed(_SHOTS_SEED)
    return task


def _limit_generation(settings: dict[str, Any], asked: int | None, positions: int | None) -> None:
    tokens = asked or settings.get("max_gen_toks", _NEW_TOKENS)
    if positions is not None and tokens >= positions:
        raise D3dsError(
            f"an answer of {tokens} tokens leaves no room for the prompt in the model's "
            f"{positions} positions. Give fewer, as in --max-new-tokens {positions // 2}"
        )
    settings["max_gen_toks"] = tokens


def _use_items(config: dict[str, Any], items: list[dict[str, Any]], file: DataPath) -> None:
    """Score a local file's items. Few-shot examples then come from the other items."""
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(items))
    config |= {"custom_dataset": lambda **_: data, "test_split": "test"}
    config |= {"training_split": None, "validation_split": None}
    if "fewshot_config" not in config:
        config["fewshot_split"] = "test"
        if len(items) <= (shots := config["num_fewshot"]):
            raise D3dsError(
                f"{file}: {len(items)} items are too few for {shots} shots; see --shots"
            )


def _all_of_math(repository: str) -> Any:
    """Load MATH's subjects as one split, which weights them by size as the harness does."""

    def load(**_: Any) -> Any:
        parts = [datasets.load_dataset(repository, name, split="test") for name in _MATH_SUBJECTS]
        return datasets.DatasetDict(test=datasets.concatenate_datasets(parts))

    return load


def _run_tests(item: dict[str, Any], completions: list[str]) -> dict[str, float]:
    program = f"{item['prompt']}{completions[0]}\n{item['test']}\ncheck({item['entry_point']})"
    return {"pass@1": float(runs_to_the_end(program))}
