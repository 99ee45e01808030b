"""Opens a GGUF as whichever architecture it holds, reading its header alone."""

import os
from contextlib import ExitStack, closing

from dsv41_stream.common.published import locate
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles

from .base import Model
from .deepseek_v4.model import V4
from .deepseek_v41.model import V41
from .granite.forward import Granite

FilePath = str | os.PathLike[str]
MODELS: tuple[type[Model], ...] = (V41, V4, Granite)
ARCHITECTURES = {model.architecture: model for model in MODELS}


def open_model(
    path: FilePath,
    draft: FilePath | None = None,
    revision: str = "auto",
    tail: str = "exact",
    dense: str = "file",
    *,
    vision: FilePath | None = None,
    allow_truncated: bool = False,
) -> Model:
    """Open a model with its draft and image encoder, if any. The caller closes it.

    Each is a path or a pulled name. One that may be truncated is good for planning only.
    """
    with ExitStack() as on_failure:

        def open_files(path: FilePath) -> ModelFiles:
            files = ModelFiles(locate(path, allow_truncated), allow_truncated)
            return on_failure.enter_context(closing(files))

        files = open_files(path)
        name = Keys(files, "general.").text("architecture")
        if any(name in model.draft_architectures for model in MODELS):
            raise InputError(f"{files.path} is a draft. Name its target, and give it as --draft.")
        if any(name in model.encoder_architectures for model in MODELS):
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
            model.add_draft(open_files(draft))
        if vision is not None:
            model.add_encoder(open_files(vision))
        on_failure.pop_all()
        return model
