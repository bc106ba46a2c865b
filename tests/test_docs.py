"""The manual's links lead somewhere, and its reference has every flag."""

import importlib
import re
from argparse import ArgumentParser
from pathlib import Path

import pytest

from drafthead.training.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        assert not anchor or anchor in anchors(linked), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def flags(command):
    module = "training.command" if command == "train" else f"cli.{command}"
    parser = ArgumentParser()
    importlib.import_module(f"drafthead.{module}").add_arguments(parser)
    return {name for action in parser._actions for name in action.option_strings} - {"-h"}


@pytest.mark.parametrize(
    "command", ["train", "generate", "bench", "audit", "export", "data", "serve"]
)
def test_the_reference_has_every_flag(command):
    documented = set(re.findall(r"--[a-z-]+", (ROOT / "docs/commands.md").read_text()))
    assert flags(command) - documented == set()


def test_the_manual_lists_every_key_and_no_other():
    listed = re.findall(
        r"^\| (`[^|]+)\|",
        (ROOT / "docs/recipes.md").read_text().partition("## Keys")[2],
        re.M,
    )
    keys = {key for cell in listed for key in re.findall("`(.+?)`", cell)}
    flat = Recipe().flat()
    assert keys == {*flat, *(f"data.server.{key}" for key in flat["data.server"])} - {"data.server"}
