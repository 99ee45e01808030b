"""Reads the manual's Markdown: its pages, code blocks, sections and tables."""

import re
from typing import NamedTuple

from paths import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Every other page at the top is a part of the guide, so a new one is run without being listed.
GUIDE = [
    page
    for page in PAGES
    if page.parent in (ROOT, DOCS) and page.stem not in ("reference", "measurements")
]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str
    line: int  # where its text starts in the page


def blocks(page):
    text = page.read_text()
    return [
        Block(found[1], found[2], text.count("\n", 0, found.start(2)) + 1)
        for found in _FENCED.finditer(text)
    ]


def commands(block):
    """The lines of a shell block, with continued lines joined."""
    return [line for line in block.text.replace("\\\n", "").splitlines() if line.strip()]


def prose(page):
    """The page without its code blocks."""
    return _FENCED.sub("", page.read_text())


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def sections(page):
    """The text under each heading, up to the next heading of any level."""
    _, *parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.M)
    return {
        title.replace("`", ""): text for title, text in zip(parts[::2], parts[1::2], strict=True)
    }


def rows(text):
    """The cells of each row in the text's first table, without its header."""
    table = re.search(r"(^\|.*\n)+", text, re.M)
    lines = table[0].splitlines()[2:] if table else []
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
