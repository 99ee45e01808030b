"""The published V4.1 files that `pull` fetches, and where it has put them."""

import os
from pathlib import Path
from typing import NamedTuple

from dsv41_stream.common.folders import cache_folder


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
    sha256: str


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
        "its DSpark draft, for --draft",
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


def pulled_model(unfinished: bool = False) -> Path | None:
    """The model that runs when none is named. `unfinished` also accepts a partial download."""
    paths = [pulled_path(file) for file in PUBLISHED.values() if file.role == "model"]
    if unfinished:
        paths += [partial_path(path) for path in paths]
    return next((path for path in paths if os.path.isfile(path)), None)


def how_to_get_a_model() -> str:
    """Advice for a user who has no V4.1 file yet."""
    for name, published in PUBLISHED.items():
        if published.role != "model":
            continue
        path = pulled_path(published)
        if os.path.isfile(partial_path(path)):
            return f"The download of V4.1 is unfinished: `dsv41-stream pull {name}` continues it."
        if os.path.islink(default_path(published)):
            return f"V4.1 was pulled to {path}, and is not there now. Is its drive mounted?"
    return "For V4.1, run `dsv41-stream pull q2`, or name its GGUF file."
