"""The published files that `pull` fetches, where it has put them, and their names as paths."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dsv41_stream.errors import InputError

from .folders import cache_folder
from .types import FilePath


class Repository(NamedTuple):
    name: str  # on Hugging Face
    commit: str


class Published(NamedTuple):
    """A file on Hugging Face, pinned by its commit and hash."""

    role: str  # "model", "draft", "encoder" or "shard"
    summary: str
    repository: Repository
    file_name: str
    size: int
    sha256: str  # empty where there is no pin: the hub then gives the commit, size and hash
    revision: str | None = "1017"  # of its weights, as the `revision` option spells it
    hub_folder: str = ""
    later_shards: tuple[tuple[int, str], ...] = ()  # the size and sha256 of each
    trade: str = ""  # what an owner gives up with this file

    def files(self) -> list[Published]:
        """This file, and then each later shard."""
        shards = [self]
        for number, (size, sha256) in enumerate(self.later_shards, start=2):
            name = self.file_name.replace("-00001-of-", f"-{number:05}-of-")
            shards.append(self._replace(file_name=name, size=size, sha256=sha256, later_shards=()))
        return shards

    @property
    def total_size(self) -> int:
        return sum(file.size for file in self.files())


_ANTIREZ = Repository(
    "antirez/deepseek-v4.1-flash-gguf", "9dcee51692e6540f697141fc98b097e3c96492a3"
)
_KYUZ0 = Repository("kyuz0/deepseek-v4.1-flash-gguf", "20408f699619df7071aa7cda6034e9cef5bf804b")
_NAZESHINJITE = Repository(
    "nazeshinjite/DeepSeek-V4.1-Flash-1017-ds4-GGUF", "796f58533a0e4b7a89cb006b22aeb44e783f0323"
)
_UNSLOTH = Repository(
    "unsloth/DeepSeek-V4.1-Flash-1017-GGUF", "f924b94f19c1fea02c06a65c8475b0a45e2b88b1"
)
_ISTA = Repository(
    "ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-GGUF", "65d53bc8be65123e255ff02f3ded958b6dbf54fd"
)
_ANTIREZ_V4 = Repository("antirez/deepseek-v4-gguf", "86bb38ce2ba7a98ab0e550359fec5f48859dc723")

PUBLISHED = {  # of several pulled models, the first one here runs
    "q2": Published(
        "model",
        "the current model (1017), with 2-bit experts",
        _ANTIREZ,
        "DeepSeek-V4.1-Flash-1017-IQ2_XXS-Q2_K-imatrix.gguf",
        365_713_686_528,
        "5296e85ff64b42ecb62c8d0c0c54e1caa07e3df8e93112f2365ebbaed62ce93a",
    ),
    "draft": Published(
        "draft",
        "its DSpark draft, which comes with it",
        _KYUZ0,
        "DeepSeek-V4.1-Flash-1017-DSpark-MXFP4.gguf",
        7_966_294_016,
        "d3efe0b1f6b6fea54f1c58c5cbeb3fded5967b15b64476aed00c95806ad3e3e9",
    ),
    "vision": Published(
        "encoder",
        "its image encoder",
        _NAZESHINJITE,
        "DeepSeek-V4.1-Flash-1017-Vision.gguf",
        970_555_552,
        "861f1097e8686111fa23dc4a6bf139fd0c4cc114db2f1b4090a267f7683c0dbf",
    ),
    "q2-kyuz0": Published(
        "model",
        "1017 again, quantized with another imatrix",
        _KYUZ0,
        "DeepSeek-V4.1-Flash-1017-Q2.gguf",
        365_713_686_528,
        "5365629079214ff28becbbab7c0900ef9865b79c0f0c64d951924bb362ae5b67",
    ),
    "q2-september": Published(
        "model",
        "the earlier revision",
        _ANTIREZ,
        "DeepSeek-V4.1-Flash-Q2.gguf",
        365_713_686_528,
        "1ce6a8f8806205c13330d7ca287bd198331dc5ca35ccc5d8a9a92a188a6f6f42",
        revision="september",
    ),
    "iq1m": Published(
        "model",
        "1017 in unsloth's UD-IQ1_M: smaller and faster than q2, and less accurate",
        _UNSLOTH._replace(commit="8a6ec9cf118e785a362ea94ee123c61c70553be6"),
        "DeepSeek-V4.1-Flash-1017-UD-IQ1_M-00001-of-00005.gguf",
        5_780_868,
        "5197c309479c7be06e3612dc696d7f18e13e5942cfe52e70c3c586b7e585a5ac",
        hub_folder="UD-IQ1_M",
        later_shards=(
            (49_707_332_128, "fbfb546557a33f41332ffbed7f15fbed249b9f7796975d9db571c8cf3870f335"),
            (49_292_777_280, "394b7a06e04d4b1b96b6028ec3d4dec49e4716900c26a493e8c2aa38a357ea1a"),
            (40_803_165_856, "323a7f59a2938879eaac82b37c443c85151e518071ad44c79b1e4580c91d0ed7"),
            (110_595_290_592, "771805301e695d72d268151dfc43043581ba904298574aa879d4349cbe67b020"),
        ),
        trade="iq1m trades accuracy for speed. Its experts take 132 GB where q2's take 153, and "
        "its dense weights and Engram tables have fewer bits too. So each token reads less, and "
        "more experts fit in memory, but its answers are further from the original model's. "
        "This project has not measured how far.",
    ),
    "v4-flash": Published(
        "model",
        "DeepSeek-V4 Flash (0731), with 2-bit experts",
        _ANTIREZ_V4,
        "DeepSeek-V4-Flash-IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix-0731.gguf",
        86_720_111_488,
        "ca22ae2f838e14077c22bc1c1417b71b45b5e5a3687bd96c2ac6e17fdb6261c0",
        revision="current",
    ),
    "v4-flash-q4": Published(
        "model",
        "the same, with 4-bit experts",
        _ANTIREZ_V4,
        "DeepSeek-V4-Flash-Q4KExperts-F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out-"
        "chat-v2-imatrix-0731.gguf",
        164_633_502_592,
        "6bb77b5ddcbc2d974c687cfb63d644ecfb295581b4a53fa4c1d810aea538254a",
        revision="current",
    ),
    "v4-pro": Published(
        "model",
        "DeepSeek-V4 Pro (0813), with 2-bit experts",
        _ANTIREZ_V4,
        "DeepSeek-V4-Pro-IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-Instruct-imatrix-0813.gguf",
        464_627_334_560,
        "c4d997ab9894b6c78b759f7869fe1726b6314b6515f6ff82607df3797c5eb193",
        revision="current",
    ),
    "draft-small": Published(
        "draft",
        "1017's draft with 2-bit experts, by Lucebox. It is used in place of `draft`",
        Repository("Lucebox/DeepSeek-V4.1-Flash-1017-ROCMFP-GGUF", "main"),
        "DeepSeek-V4.1-Flash-1017-DSpark-draft-Q2K-Q4K.gguf",
        4_900_000_000,  # roughly
        "",
    ),
    "draft-unsloth": Published(
        "draft",
        "1017's draft in llama.cpp's layout",
        _UNSLOTH,
        "dspark-DeepSeek-V4.1-Flash-1017-Q8_0.gguf",
        7_976_914_240,
        "6ba6ac1b331c540691a209e7fc97dec2a24e295acb1e755c84c7d24a4373927a",
    ),
    "ista-engram": Published(
        "shard",
        "the last shard of ISTA's six-shard sets",
        _ISTA,
        "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf",
        110_595_290_816,
        "3dac4c54893ad7aa89103c0028500eadc78e74112cef3a2930a97e67dc9fb4f3",
    ),
}
_DRAFTS = ("draft-small", "draft", "draft-unsloth")  # smaller experts take fewer slots and reads


def default_path(published: Published) -> Path:
    """The file's path in the cache folder. It is a symlink if the file was pulled elsewhere."""
    return cache_folder() / "models" / published.file_name


def pulled_path(published: Published) -> Path:
    """Where the file is, or will be."""
    path = default_path(published)
    return path.parent / path.readlink() if os.path.islink(path) else path


def partial_path(path: Path) -> Path:
    """The name that a download has until its hash has been checked."""
    return path.with_name(f"{path.name}.partial")


def shard_paths(published: Published, first: Path) -> list[Path]:
    """The path of each of its files, given the first one's."""
    return [first, *(first.with_name(shard.file_name) for shard in published.files()[1:])]


def is_pulled(published: Published) -> bool:
    """Whether all of its files are there."""
    return all(map(os.path.isfile, shard_paths(published, pulled_path(published))))


def why_not_pulled(name: str) -> str | None:
    """What became of a download that was begun and cannot be used. None if none was begun."""
    published = PUBLISHED[name]
    first = pulled_path(published)
    paths = shard_paths(published, first)
    if any(map(os.path.isfile, [*paths, *map(partial_path, paths)])):
        return f"The download of {name} is unfinished: `dsv41-stream pull {name}` continues it."
    if os.path.islink(default_path(published)):
        return (
            f"{name} was pulled to {first}, and is not there now. Is its drive mounted? If the "
            f"file is gone, run `dsv41-stream pull {name} --dir FOLDER`."
        )
    return None


def hides_pulled_name(path: Path) -> bool:
    """Whether `path` is a file or a folder of shards. Only those win over a pulled name."""
    return os.path.isfile(path) or any(path.glob("*-of-*.gguf"))


def locate(given: FilePath, unfinished: bool = False) -> Path:
    """The file that a path or a pulled name stands for. A file of that name wins.

    Raises InputError for a name that is not pulled yet. `unfinished` accepts a partial download.
    """
    path = Path(os.path.expanduser(given))
    name = os.fspath(given).lower()
    if name not in PUBLISHED:
        return path.absolute() if str(path).lower() in PUBLISHED else path  # ./q2 stays a path
    if hides_pulled_name(path):
        return path
    published = PUBLISHED[name]
    path = pulled_path(published)
    if is_pulled(published):
        return path
    if unfinished and not published.later_shards and os.path.isfile(partial_path(path)):
        return partial_path(path)
    raise InputError(
        why_not_pulled(name) or f"{name} is not pulled yet. Run `dsv41-stream pull {name}`."
    )


def drafts_of(revision: str | None) -> list[str]:
    """The names of the published drafts for a model of this revision, the best first."""
    return [name for name in _DRAFTS if PUBLISHED[name].revision == revision]


def pulled_drafts(revision: str | None) -> list[Path]:
    """The pulled drafts for a model of this revision, the best first."""
    drafts = [PUBLISHED[name] for name in drafts_of(revision)]
    return [pulled_path(draft) for draft in drafts if is_pulled(draft)]


def pulled_revision(path: Path) -> str | None:
    """The revision of a file that `pull` has put in place, under any link. None for other files."""
    for published in PUBLISHED.values():
        with suppress(OSError):
            if path.samefile(pulled_path(published)):
                return published.revision
    return None
