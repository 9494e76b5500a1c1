"""The options that choose tasks to score, which `d3ds eval` and `d3ds compare` share."""

from dataclasses import dataclass
from typing import Any

import click

from d3ds.config.section import unknown_key_hint
from d3ds.console import stacked
from d3ds.errors import D3dsError
from d3ds.extras import require

PERPLEXITY = "perplexity"
HARNESS_TASKS = ("hellaswag", "piqa", "openbookqa", "copa", "gsm8k", "math", "humaneval")


@dataclass(frozen=True)
class Scoring:
    """The tasks to score a model on, and the options that shape them."""

    tasks: tuple[str, ...] = ()
    limit: int | None = None
    shots: int | None = None
    chat_template: bool = False
    max_new_tokens: int | None = None
    run_generated_code: bool = False
    eval_batch_size: int = 8
    seq_len: int | None = None
    text_field: str | None = None
    domain_field: str | None = None

    def files(self) -> dict[str, list[str]]:
        """Return each task's files. A task with none takes its data from the hub."""
        from d3ds.data.remote.url import located

        files: dict[str, list[str]] = {}
        for entry in self.tasks:
            given, equals, file = entry.partition("=")
            name = given.strip().lower()
            if name not in (known := [PERPLEXITY, *HARNESS_TASKS]):
                raise D3dsError(f"--task {given}: no such task; {unknown_key_hint(name, known)}")
            if (name == PERPLEXITY or equals) and not file:
                raise D3dsError(f"--task {entry}: name the data, as in {name}=FILE")
            if name in files and name != PERPLEXITY:
                raise D3dsError(f"--task {name} is given twice")
            files.setdefault(name, []).extend([str(located(file))] if file else [])
        return files

    def check(self) -> None:
        """Raise every error that can be found without loading the model."""
        from d3ds.data.readers.sources import find_shards
        from d3ds.data.remote.url import located
        from d3ds.evaluation.items import read_items

        for name, files in self.files().items():
            if name == PERPLEXITY:
                for pattern in files:
                    find_shards(pattern)
                continue
            if name == "humaneval" and not self.run_generated_code:
                raise D3dsError(
                    "--task humaneval runs code that the model writes. To allow that, add "
                    "--run-generated-code, on a machine where such code can do no harm."
                )
            require("lm_eval", f"--task {name}")
            require("accelerate", f"--task {name}")
            if name == "math":
                require("math_verify", "--task math")
            for file in files:
                read_items(name, located(file))

    def settings(self, task: str) -> dict[str, Any]:
        """Return the options that affect the task's scores and differ from their defaults."""
        keys = ["seq_len", "text_field", "domain_field"]
        if task != PERPLEXITY:
            keys = ["shots", "chat_template", "max_new_tokens"]
        given = {key: getattr(self, key) for key in ["limit", *keys]}
        return {key: value for key, value in given.items() if value != getattr(Scoring, key)}


_COUNT = click.IntRange(min=1)
scoring_options = stacked(
    click.option(
        "--task",
        "tasks",
        multiple=True,
        metavar="NAME[=FILE]",
        help=f"{PERPLEXITY}=FILE, or one of {', '.join(HARNESS_TASKS)}: "
        "from the hub, or from FILE.",
    ),
    click.option("--limit", type=_COUNT, help="Score only so many items of a task or source."),
    click.option(
        "--shots", type=click.IntRange(min=0), help="Worked examples.  [default: the task's]"
    ),
    click.option("--chat-template", is_flag=True, help="Put each prompt in the chat template."),
    click.option("--max-new-tokens", type=_COUNT, help="[default: the task's]"),
    click.option(
        "--run-generated-code",
        is_flag=True,
        help="Let humaneval run the model's code, with limits on time and memory.",
    ),
    click.option(
        "--eval-batch-size", type=_COUNT, default=8, show_default=True, help="Items in a pass."
    ),
    click.option(
        "--seq-len",
        type=click.IntRange(min=2),
        help="perplexity: tokens per sample.  [default: the run's, or up to 1024]",
    ),
    click.option("--text-field", metavar="FIELD", help="perplexity: the field to read."),
    click.option("--domain-field", metavar="FIELD", help="perplexity: the source's field."),
)
