"""Opens a GGUF as whichever architecture it holds, reading its header alone."""

import os
from collections.abc import Callable
from pathlib import Path

from dsv41_stream.expert_store.errors import InputError

from .granite import Granite
from .model_files import Keys, ModelFiles
from .network import Model
from .v41.forward import V41

ARCHITECTURES: dict[str, Callable[[ModelFiles], Model]] = {
    V41.architecture: V41,
    Granite.architecture: Granite,
}


def open_model(path: str | os.PathLike[str]) -> Model:
    """The caller closes `model.files`."""
    files = ModelFiles(Path(os.path.expanduser(path)))
    try:
        name = Keys(files, "general.").text("architecture")
        if name not in ARCHITECTURES:
            raise InputError(
                f"{files.path} holds the architecture {name[:40]!r}. "
                f"Use a {' or '.join(ARCHITECTURES)} model."
            )
        return ARCHITECTURES[name](files)
    except BaseException:
        files.close()
        raise
