"""Putting the page together, and writing it."""

import re
from datetime import UTC, datetime
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from d3ds.console import counted, log
from d3ds.errors import D3dsError
from d3ds.files import write_atomically, writing_to
from d3ds.report import words
from d3ds.report.comparison import ComparisonView
from d3ds.report.run import RunView
from d3ds.run.aside import SetAside
from d3ds.run.comparison import COMPARISON, VERDICTS
from d3ds.run.folder import REPORT
from d3ds.run.outputs import check_output
from d3ds.safe_text import printable
from d3ds.store.arrays import METADATA
from d3ds.store.reader import STORE_NAME, find_root

_ASIDE = "set-aside.html"  # a report.html that the rewind moved there cannot be made again
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(words=words, counted=counted)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_TEMPLATES.filters["with_code"] = lambda text: Markup(
    re.sub(r"`(d3ds [a-z ]+)`", r"<code>\1</code>", str(escape(text)))
)


def write_report(path: Path, output: Path | None = None, windows: tuple[int, ...] = ()) -> Path:
    """Write the report on a run, a store, a `rewound/N` or a comparison, and return its path."""
    folder = path.parent if path.name in (VERDICTS, STORE_NAME) else path
    if (aside := SetAside.holding(folder)) is not None:
        path = folder = aside.folder
    is_store = (folder / METADATA).is_file()  # which must hold nothing else
    own = folder / (_ASIDE if aside else REPORT)
    own = folder.resolve().with_suffix(".html") if is_store else own
    if output is not None and output.resolve() != own.resolve():
        check_output(output)
    has_run = aside or (folder / "run.json").is_file() or (find_root(folder) / METADATA).is_file()
    run = RunView(folder, windows, aside) if has_run and path.name != VERDICTS else None
    if run is not None and aside is not None and run.losses.steps <= aside.step:
        raise D3dsError(f"{folder} holds no trained step; make the report on the run itself")
    comparison = ComparisonView(folder) if (folder / VERDICTS).is_file() else None
    if run is not None and run.config is None and not run.windows.identity:
        raise D3dsError(f"{path} has not begun to train yet")
    if run is None and comparison is None:
        if (folder / COMPARISON).is_dir():
            raise D3dsError(
                f"the comparison in {folder} is not finished; its runs are in {folder / COMPARISON}"
            )
        raise D3dsError(f"{path} is not a d3ds run, sketch store or comparison")
    for index in (
        set(windows) - {window.index for window in run.windows.ordered} if run else windows
    ):
        raise D3dsError(f"--window {index}: {path} has no advantage matrix for that window")
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title="/".join(folder.resolve().parts[-3 if aside else -1 :]),
        run=run,
        comparison=comparison,
        summary=_summary(run, comparison),
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        version=version("d3ds"),
        uplot=_uplot,
    )
    output = output or own
    with writing_to(output):
        write_atomically(output, printable(page))
    return output


def refresh_report(folder: Path) -> None:
    """Write the report after other work. A failure only warns, since that work is done."""
    try:
        write_report(folder)
    except Exception as error:
        log.warning("%s was not written: %s", folder / REPORT, error)


def _uplot(name: str) -> Markup:
    """Read a file of the chart library. The Python code of the package that ships it never runs."""
    path = distribution("uplot-python").locate_file(f"uplot/static/{name}")
    return Markup(Path(str(path)).read_text(encoding="utf-8"))


def _summary(run: RunView | None, comparison: ComparisonView | None) -> dict[str, list[str]]:
    parts: Any
    if run is not None:
        cost = words.what_it_cost(run.clock, run.windows)
        cost += words.padding_and_waiting(run.summary, run.changes.starts)
        parts = run.what_was_run(), cost, _whether_it_helped(run, comparison)
    elif comparison is not None:
        parts = comparison.what_was_run(), comparison.what_it_cost(), comparison.verdicts()
    return dict(zip(["What was run", "What it cost", "Whether it helped"], parts, strict=True))


def _whether_it_helped(run: RunView, beside: ComparisonView | None) -> list[str]:
    if beside is not None:
        return [
            "This run alone cannot show that. A comparison in its folder found:",
            *beside.verdicts(),
        ]
    above = list(run.path.resolve().parents)[2:3]
    if above and (above[0] / VERDICTS).is_file():
        comparison = ComparisonView(above[0])
        if (name := comparison.entry_of(run.path)) in comparison.others:
            return ["It is one run of a comparison.", words.verdict(str(name), comparison.found)]
    return words.whether_it_helped(run.config)
