"""The manual's links, commands and config keys lead to things that exist."""

import re
from pathlib import Path

import click
import pytest

from d3ds.cli import d3ds
from d3ds.config.run import RunConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]  # which also names removed things


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", prose(page))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_heading(page):
    assert [link for link in links(page) if "://" not in link and not exists(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - listed == set()


def test_the_pages_that_the_source_names_exist():
    named = {
        link
        for folder in ("configs", "d3ds", "examples", "experiments", "launch")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".sh", ".yaml")
        for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert named
    assert [link for link in named if not exists(link, ROOT / "README.md")] == []


def test_the_commands_and_options_in_the_manual_exist():
    text = "\n".join(page.read_text() for page in MANUAL).replace("\\\n", "")
    lines = re.findall(r"(?:^    |`)d3ds ([a-z][^`\n#]*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        command, words = d3ds, line.split()
        while isinstance(command, click.Group) and words:
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts}
        assert set(re.findall(r"--[a-z][\w-]*", line)) <= options, line


def test_the_config_keys_in_the_manual_exist():
    text = "\n".join(page.read_text() for page in MANUAL)
    keys = re.findall(r"`(model|data|train|order|mix)\.(\w+)[`:]", text)
    assert keys
    for section, key in keys:
        assert key in RunConfig.model_fields[section].annotation.model_fields, f"{section}.{key}"
