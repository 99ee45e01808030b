"""Reads a service's answers: a `manifest.tsv`, and the prompts and responses that it lists."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import msgspec

from dsv41_stream import InputError
from dsv41_stream.common.text_files import read_text

MANIFEST = "manifest.tsv"
MAX_MANIFEST_CHARACTERS = 1 << 20
MAX_PROMPT_CHARACTERS = 1 << 20
MAX_RESPONSE_CHARACTERS = 4 << 20  # about 700 tokens with 20 alternatives each


class Alternative(msgspec.Struct):
    """A token and its log probability, as Chat Completions gives them."""

    logprob: Annotated[float, msgspec.Meta(le=1e-3)]
    token: str = ""
    utf8: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = msgspec.field(
        name="bytes", default=None
    )

    @property
    def spelling(self) -> bytes:
        return self.token.encode() if self.utf8 is None else bytes(self.utf8)


class Position(Alternative, kw_only=True):
    """A token that the service generated, with its top alternatives."""

    top_logprobs: Annotated[list[Alternative], msgspec.Meta(min_length=1)]


class _Logprobs(msgspec.Struct):
    content: list[Position]


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class Response(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None
    system_fingerprint: str | None = None

    @property
    def positions(self) -> list[Position]:
        return self.choices[0].logprobs.content


class Entry(NamedTuple):
    """A line of the manifest. Its paths are relative to the root of the data's repository.

    The continuation's file is not needed: the response has its tokens.
    """

    id: str
    prompt: PurePosixPath
    response: PurePosixPath


class Case(NamedTuple):
    """The files of one prompt and its answer. They are read on demand, to save memory."""

    entry: Entry
    prompt_path: Path
    response_path: Path

    def prompt(self) -> str:
        return read_text(self.prompt_path, MAX_PROMPT_CHARACTERS)

    def response(self) -> Response:
        text = read_text(self.response_path, MAX_RESPONSE_CHARACTERS)
        try:
            return msgspec.json.decode(text, type=Response)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{self.response_path} is not a Chat Completions response with top_logprobs: "
                f"{error}. Replace it with a whole one."
            ) from error


def read_manifest(path: Path) -> list[Entry]:
    entries = []
    for number, line in enumerate(read_text(path, MAX_MANIFEST_CHARACTERS).split("\n"), 1):
        if not line.strip() or line.startswith("#"):
            continue
        columns = [column.strip() for column in line.split("\t")]
        if len(columns) < 4 or not all(columns[:4]):
            raise InputError(
                f"Line {number} of {path} is not a case. It needs an id and the paths of a prompt, "
                "a continuation and a response, with tabs between them."
            )
        entries.append(Entry(columns[0], PurePosixPath(columns[1]), PurePosixPath(columns[3])))
    if not entries:
        raise InputError(f"{path} lists no case. Name a folder of answers.")
    return entries


def find_cases(named: str, most: int | None) -> list[Case]:
    """Validate and return the first `most` cases of a manifest, or of the one in a folder."""
    manifest = Path(os.path.expanduser(named)).resolve()
    if not manifest.is_file():
        manifest /= MANIFEST
    if not manifest.is_file():
        raise InputError(f"{manifest} is not there. Give --answers the folder of a {MANIFEST}.")
    cases = [
        Case(entry, _locate(entry.prompt, manifest), _locate(entry.response, manifest))
        for entry in read_manifest(manifest)[:most]
    ]
    for case in cases:
        case.prompt()
        case.response()
    return cases


def _locate(listed: PurePosixPath, manifest: Path) -> Path:
    """Find a listed file, whether the manifest's folder is in its repository or was copied out."""
    folder = manifest.parent
    parts = listed.parts or (".",)
    in_repository = [top.parent / listed for top in manifest.parents if top.name == parts[0]]
    copied_out = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
    for path in in_repository + copied_out:
        if path.is_file():
            return path
    raise InputError(f"{manifest} lists {listed}, which is not there. Copy the whole folder.")
