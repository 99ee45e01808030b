"""Opens a GGUF as whichever architecture it holds, reading its header alone."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.model_files import Keys, ModelFiles
from dsv41_stream.runtime.network import Model

from .deepseek_v41.draft import Draft, Drafted
from .deepseek_v41.forward import V41
from .granite import Granite

FilePath = str | os.PathLike[str]
ARCHITECTURES: dict[str, Callable[[ModelFiles, str], Model]] = {
    V41.architecture: V41,
    Granite.architecture: Granite,
}


def open_model(path: FilePath, draft: FilePath | None = None, revision: str = "auto") -> Model:
    """The caller closes the model."""
    with ExitStack() as on_failure:
        files = on_failure.enter_context(closing(ModelFiles(Path(os.path.expanduser(path)))))
        name = Keys(files, "general.").text("architecture")
        if name == Draft.architecture:
            raise InputError(f"{files.path} is a draft. Name its target, and give it as --draft.")
        if name not in ARCHITECTURES:
            raise InputError(
                f"{files.path} holds the architecture {name[:40]!r}. "
                f"Use a {' or '.join(ARCHITECTURES)} model."
            )
        model = ARCHITECTURES[name](files, revision)
        if draft is not None:
            files = on_failure.enter_context(closing(ModelFiles(Path(os.path.expanduser(draft)))))
            model = Drafted(model, files)
        on_failure.pop_all()
        return model
