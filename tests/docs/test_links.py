"""Whatever the manual points at exists, and so does every page that the code points at."""

import re
import shlex

import pytest
from manual import PAGES, blocks, code_spans, commands, prose, sections
from paths import ROOT

from dsv41_stream.tools.cli import VERBS, verb_parser

FOLDERS = "streamer runtime expert_store engram tools tests benchmarks examples scripts docs .ci"
_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS.replace(' ', '|')})/[\w./*-]*")
_PAGE = re.compile(r"(?<![\w/])(?<!'s )(docs/[\w/-]+\.md)#?([\w-]*)")  # not another project's
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def anchors(page):
    """As GitHub makes them from the headings."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in sections(page)}


def links(page):
    """The file and the anchor of each link that stays in the project."""
    for target in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def is_dead(file, anchor):
    return not file.exists() or (anchor and anchor not in anchors(file))


@each_page
def test_links_resolve(page):
    assert [link for link in links(page) if is_dead(*link)] == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@each_page
def test_named_paths_exist(page):
    code = " ".join([*code_spans(prose(page)), *(block.text for block in blocks(page))])
    paths = {path.rstrip("./") for path in _PATH.findall(code)}
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@each_page
def test_commands_parse(page):
    """Also those that no test runs: the ones in a sentence, and the ones outside the guide."""
    lines = [line for block in blocks(page) if block.language == "sh" for line in commands(block)]
    for line in [*lines, *code_spans(prose(page))]:
        if found := re.match(r"(?:\w+=\S+ )*dsv41-stream ([a-z]+)([^>]*)", line):
            assert found[1] in VERBS, line
            verb_parser(found[1]).parse_args(shlex.split(found[2], comments=True))


def test_pages_that_the_code_names_exist():
    dead = []
    for folder in set(FOLDERS.split()) - {"docs"}:
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and file.suffix in ("", ".py", ".sh", ".c", ".h", ".html"):
                named = _PAGE.findall(file.read_text())
                dead += [(file, path) for path, anchor in named if is_dead(ROOT / path, anchor)]
    assert dead == []
