"""The manual's links lead somewhere, and its commands are ones that the program takes."""

import re
import shlex
from pathlib import Path

import pytest

from perfcore.cli.parser import parse

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each local link's file, and its anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def leads_somewhere(file, anchor):
    return file.exists() and (not anchor or anchor in anchors(file))


@each_page
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()
    linked = {file for page in PAGES for file, _ in links(page)}
    assert set(ROOT.glob("docs/images/*")) - linked == set()


def test_the_pages_that_the_source_cites_exist():
    folders = ("perfcore", "kernels", "pages", "scripts", "benchmarks", "examples", "tests")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")] + [*ROOT.iterdir()]
    cited = {
        (file.name, *citation)
        for file in files
        if file.suffix in (".py", ".toml", ".txt", ".ipynb", ".html")
        for citation in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", file.read_text("utf-8"))
    }
    assert cited
    assert [each for each in cited if not leads_somewhere(ROOT / each[1], each[2])] == []


@each_page
def test_the_scripts_and_tests_that_it_names_exist(page):
    pattern = r"(?<![\w/])(?:benchmarks|examples|pages|scripts|tests)/[\w/]+\.py"
    named = re.findall(pattern, page.read_text("utf-8"))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_commands_that_it_shows_parse():
    blocks = (block for page in PAGES for block in FENCED.findall(page.read_text("utf-8")))
    shell = "".join(code for language, code in blocks if language == "sh").replace("\\\n", "")
    commands = re.findall(r"(?:^|-m )perfcore\b(.*)", shell, re.MULTILINE)
    assert commands
    for command in commands:
        assert parse(shlex.split(command, comments=True)).command, command
