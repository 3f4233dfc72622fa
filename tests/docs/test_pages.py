"""The manual agrees with the code, and all that it points to is there."""

import re

import pytest
import typer

from docs import generate
from ingestd.cli.main import app
from tests.docs.pages import FENCED, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The files that can name a page in a comment or a message.
SOURCES = [
    ROOT / "Makefile",
    *(
        file
        for folder in (
            ".ci",
            "benchmarks",
            "config",
            "core",
            "examples",
            "ingestd",
            "kernels",
            "systemd",
            "tests",
        )
        for file in (ROOT / folder).rglob("*")
        if file.suffix
        in (".py", ".c", ".h", ".cl", ".js", ".html", ".yaml", ".yml", ".service", ".sh", ".sbatch")
    ),
]


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def resolves(link, page):
    """Whether a link on `page` leads to a file, and to one of its headings if it names any."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_generated_reference_is_current():
    for file, text in generate.pages().items():
        assert file.read_text() == text, "run `make docs`"


def test_every_link_resolves():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert len(found) > 100
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in found if not resolves(link, page)] == []


@pytest.mark.parametrize("link", ["absent.md", "guarantees.md#absent", "#absent"])
def test_a_broken_link_is_noticed(link):
    assert not resolves(link, ROOT / "docs/index.md")


def test_every_page_that_the_source_names_exists():
    pattern = re.compile(r"\bdocs/[\w/-]+\.(?:md|png)(?:#[\w-]+)?")
    found = [(file, path) for file in SOURCES for path in pattern.findall(file.read_text())]
    assert len(found) > 10
    readme = ROOT / "README.md"
    assert [f"{file.relative_to(ROOT)}: {path}" for file, path in found if not resolves(path, readme)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in links(index)}
    assert {page.resolve() for page in PAGES[1:] if page != index} - listed == set()


def test_the_commands_on_the_pages_have_the_flags_that_they_are_given():
    commands = typer.main.get_command(app).commands
    found = [
        (page, name, flag)
        for page in PAGES
        for name, rest in re.findall(r"\bingestd ([a-z]+) ([^`#&\n]*)", page.read_text())
        for flag in re.findall(r"(?<= )--[a-z-]+", f" {rest}")
    ]
    assert len(found) > 30
    for page, name, flag in found:
        flags = [one for option in commands[name].params for one in (*option.opts, *option.secondary_opts)]
        assert flag in flags, f"{page.name}: ingestd {name} {flag}"
