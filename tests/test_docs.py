"""Holds the manual to the code: its links, its generated reference and the names that it lists."""

import re
import runpy
from argparse import ArgumentParser
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

from drafthead.cli import COMMANDS
from drafthead.inference import Chunk, Completion
from drafthead.inference.engine import Settings
from drafthead.inference.loading import EngineArgs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))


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
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == REFERENCE["page"](), "run `make docs`"


def test_a_flag_needs_a_description(monkeypatch):
    monkeypatch.setattr(COMMANDS["audit"], "add_arguments", lambda p: p.add_argument("--bare"))
    with pytest.raises(ValueError, match="--bare BARE has no description"):
        REFERENCE["page"]()


def test_a_key_needs_a_description():
    with pytest.raises(ValueError, match="bare has no description"):
        list(REFERENCE["keys"](Undescribed))


@dataclass
class Undescribed:
    bare: int = 1
    described: int = 1
    """This text belongs to the second field alone."""


def test_the_examples_commands_parse():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    examples = re.findall(rf"^(?:\$ )?drafthead ({'|'.join(COMMANDS)}) ([^#\[\n]*)", text, re.M)
    assert len(examples) > 10
    for command, words in examples:
        parser = ArgumentParser(allow_abbrev=False)
        COMMANDS[command].add_arguments(parser)
        parser.parse_intermixed_args(re.findall(r'"[^"]*"|\S+', words.replace("$WORKLOAD", "")))


def test_the_inference_page_has_every_keyword_and_field():
    names = [field.name for cls in (EngineArgs, Completion, Chunk) for field in fields(cls)]
    code = " ".join(re.findall("`(.+?)`", prose(ROOT / "docs/inference.md")))
    assert {*names, *Settings.__annotations__} - set(re.findall(r"\w+", code)) == set()
