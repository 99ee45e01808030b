"""Opens a GGUF as whichever architecture it holds, reading its header alone."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles

from .base import Model
from .deepseek_v41.draft import Drafted
from .deepseek_v41.draft_config import DRAFT_ARCHITECTURES
from .deepseek_v41.forward import V41
from .granite import Granite

FilePath = str | os.PathLike[str]
ENCODER_ARCHITECTURES = ("deepseek4-vision", "clip")
ARCHITECTURES: dict[str, Callable[[ModelFiles, str, str], Model]] = {
    V41.architecture: V41,
    Granite.architecture: Granite,
}


def open_model(
    path: FilePath,
    draft: FilePath | None = None,
    revision: str = "auto",
    tail: str = "exact",
    dense: str = "file",
    *,
    allow_truncated: bool = False,
) -> Model:
    """The caller closes the model. One that may be truncated is good for planning only."""
    with ExitStack() as on_failure:

        def open_files(path: FilePath) -> ModelFiles:
            files = ModelFiles(Path(os.path.expanduser(path)), allow_truncated)
            return on_failure.enter_context(closing(files))

        files = open_files(path)
        name = Keys(files, "general.").text("architecture")
        if name in DRAFT_ARCHITECTURES:
            raise InputError(f"{files.path} is a draft. Name its target, and give it as --draft.")
        if name in ENCODER_ARCHITECTURES:
            raise InputError(
                f"{files.path} is an image encoder. Name its model, and give it as --vision."
            )
        if name not in ARCHITECTURES:
            raise InputError(
                f"{files.path} holds the architecture {name[:40]!r}. "
                f"Use a {' or '.join(ARCHITECTURES)} model."
            )
        model = ARCHITECTURES[name](files, revision, dense)
        model.notices = tuple(files.notices)
        if tail == "bounded":
            model.bound_tail()
        if draft is not None:
            model = Drafted(model, open_files(draft))
        on_failure.pop_all()
        return model
