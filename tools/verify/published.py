"""The answers of DeepSeek's service that the ds4 project collected, and fetching them.

They belong to antirez/ds4 (MIT), and are downloaded from it into the cache folder.
"""

from __future__ import annotations

import http.client
import os
import urllib.parse
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dsv41_stream import StreamError
from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder

from .answers import MANIFEST, MAX_RESPONSE_CHARACTERS, Case, find_cases, read_manifest

COMMIT = "aba2f944bd6796824fb082daecda2fb32696fc2a"
_ROOT = PurePosixPath("gguf-tools/quality-testing")
FOLDER = _ROOT / "deepseek-v4.1-flash-20260919-router"
SERVER = "https://raw.githubusercontent.com"  # unless $DSV41_ANSWERS_SERVER names a mirror
CREDIT = f"Answers of DeepSeek's service, collected by antirez/ds4 (MIT), at commit {COMMIT[:10]}."
FINGERPRINT = "aeb56401ca74e127821c4f9126dcb669"  # in each response of V4.1 in September
# What ds4 reports for itself with September's Q2 file, on all 112 cases.
DS4_FIGURES = {"nll": 0.397, "top_token_agreement": 0.903, "overlap": 0.908}

CONNECTIONS = 4
TIMEOUT_SECONDS = 30


class AnswerSet(NamedTuple):
    folder: PurePosixPath
    revision: str  # of the weights that gave them


V41 = AnswerSet(FOLDER, "september")
V4_FLASH = AnswerSet(_ROOT / "data/flash", "current")
V4_PRO = AnswerSet(_ROOT / "data/pro-0813", "current")
V4_PRO_PREVIEW = AnswerSet(_ROOT / "data/pro", "preview")
V4_REVISIONS = ("current", "preview")
V4_FLASH_EXPERTS = 256  # in a layer. Pro has more


def answers_for(revision: str, experts_per_layer: int) -> AnswerSet:
    """The answers that are nearest to a model of V4.1 or V4."""
    if revision not in V4_REVISIONS:
        return V41
    if experts_per_layer <= V4_FLASH_EXPERTS:
        return V4_FLASH
    return V4_PRO_PREVIEW if revision == V4_PRO_PREVIEW.revision else V4_PRO


def revision_of(case: Case) -> str | None:
    """Which revision of the weights gave this answer, if that is known."""
    path = case.entry.response
    if FOLDER.name in path.parts or case.response().system_fingerprint == FINGERPRINT:
        return V41.revision
    v4_sets = (V4_FLASH, V4_PRO, V4_PRO_PREVIEW)
    return next((each.revision for each in v4_sets if path.is_relative_to(each.folder)), None)


def fetch_cases(
    folder: PurePosixPath, most: int | None, progress: Callable[[int, int], object]
) -> list[Case]:
    """Download a set's first `most` cases, unless they are in the cache folder already."""
    root = cache_folder() / "answers" / COMMIT
    manifest = _fetch(folder / MANIFEST, folder, root)
    entries = read_manifest(manifest)[:most]
    paths = [path for entry in entries for path in (entry.prompt, entry.response)]
    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        for done, _ in enumerate(pool.map(lambda path: _fetch(path, folder, root), paths), 1):
            progress(done, len(paths))
    finally:
        pool.shutdown(cancel_futures=True)
    return find_cases(str(manifest), most)


def _fetch(path: PurePosixPath, folder: PurePosixPath, root: Path) -> Path:
    if not path.is_relative_to(folder) or ".." in path.parts:
        raise StreamError(f"The fetched manifest lists {str(path)!r}, outside its own folder.")
    target = root / path
    if target.is_file():
        return target
    server = os.environ.get("DSV41_ANSWERS_SERVER") or SERVER
    url = f"{server.rstrip('/')}/antirez/ds4/{COMMIT}/{urllib.parse.quote(str(path))}"
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply:
            data = reply.read(MAX_RESPONSE_CHARACTERS)
            if reply.length or reply.read(1):  # `length` is what is still to come
                raise ConnectionError("the reply was cut short, or is too long")
            if reply.headers.get_content_type() == "text/html":  # such as a proxy's login
                raise ConnectionError("a web page came in its place")
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise StreamError(
            f"{url} could not be fetched: {error}. The same command continues. Or copy that "
            "folder here by other means, and name it with --answers."
        ) from error
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        file.write(data)
    return target
