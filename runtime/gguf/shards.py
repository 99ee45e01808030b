"""From the path that a user names to the files of a model: one GGUF, or a set of shards."""

import re
from contextlib import closing
from pathlib import Path

from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.expert_store.files import ModelFile

from .header import read_header

SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
PART_NAME = re.compile(r"(?P<whole>.+)\.part(?P<number>\d{1,2})")  # one GGUF, cut at any byte
ISTA_ENGRAM = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"
MAX_LINKS = 40  # as Linux allows


def model_paths(path: Path) -> list[Path]:
    if path.is_dir():
        path = _model_in(path)
    if first_part := _first_part(path):
        return [first_part]  # its header says what to do about the rest

    # Download caches give a shard's name to a link, and users link to shards under other names.
    problems = []
    for link in _chain_of_links(path):
        match = SHARD_NAME.fullmatch(link.name)
        if match and int(match["count"]):
            try:
                return _shards(link.parent, match)
            except InputError as problem:
                problems.append(problem)
    if problems:
        raise problems[0]
    return [path]


def _model_in(folder: Path) -> Path:
    """A folder stands for the one set of shards in it."""
    names = sorted(child.name for child in folder.iterdir())
    sets = {}
    for name in names:
        if match := SHARD_NAME.fullmatch(name):
            sets[match["stem"], match["count"]] = name
    if len(sets) == 1:
        return folder / sets.popitem()[1]
    models = [name for name in names if name.lower().endswith((".gguf", ".gguf.part1"))]
    hint = f"such as {folder / models[0]}" if models else "there is none in it"
    raise InputError(f"{folder} is a folder. Name a GGUF file: {hint}.")


def _first_part(path: Path) -> Path | None:
    """X.part1, given any part of X, or X itself while it has yet to be joined."""
    match = PART_NAME.fullmatch(path.name)
    if not match and path.exists():
        return None
    first = path.with_name(f"{match['whole'] if match else path.name}.part1")
    if first.exists():
        return first
    if match and path.exists():
        raise InputError(
            f"{path} is a later part of one GGUF file. Download {first.name} beside it, and "
            "join the parts."
        )
    return None


def _chain_of_links(path: Path) -> list[Path]:
    chain = [path]
    while path.is_symlink() and len(chain) < MAX_LINKS:
        path = path.parent / path.readlink()
        chain.append(path)
    return chain


def _shards(folder: Path, name: re.Match[str]) -> list[Path]:
    count = int(name["count"])
    paths = []
    for number in range(count):
        shard = folder / f"{name['stem']}-{number + 1:05}-of-{count:05}{name['suffix']}"
        paths.append(shard if shard.exists() else _shared_shard(shard, number, count))
    return paths


def _shared_shard(missing: Path, number: int, count: int) -> Path:
    """ISTA's builds share their last shard, the Engram table, under a name of its own."""
    candidates: list[Path] = []
    for path in sorted(missing.parent.iterdir()):
        # A file with a shard's name belongs to another build, however well its numbers fit.
        if path.suffix.lower() != ".gguf" or SHARD_NAME.fullmatch(path.name):
            continue
        if _is_shard(path, number, count) and not any(map(path.samefile, candidates)):
            candidates.append(path)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"Shard {missing} is missing, and both {candidates[0].name} and {candidates[1].name} "
            f"claim to be shard {number + 1} of {count}. Move the wrong one to another folder."
        )
    engram = missing.with_name(ISTA_ENGRAM)
    if (number, count) == (5, 6) and engram.exists():
        _split_keys(engram)  # raises if it is not even a GGUF
        raise InputError(
            f"Shard {missing} is missing, and {engram.name} is not it: the four-shard sets' file "
            "has this name and size too, with an older header. Replace it with the one that "
            "`dsv41-stream pull ista-engram` fetches."
        )
    raise InputError(f"Shard {missing} is missing. Download it beside the others.")


def _split_keys(path: Path) -> list[object]:
    with closing(ModelFile(path)) as file:
        metadata = read_header(file).metadata
    return [metadata.get("split.no"), metadata.get("split.count")]


def _is_shard(path: Path, number: int, count: int) -> bool:
    try:
        keys = _split_keys(path)
    except StreamError:
        return False
    return all(type(key) is int for key in keys) and keys == [number, count]
