"""`dsv41-stream pull`: list the published files, download one, or remove it."""

import argparse
import os
import shlex
from pathlib import Path

from dsv41_stream.common.published import (
    PUBLISHED,
    Published,
    default_path,
    is_pulled,
    partial_path,
    pulled_drafts,
    pulled_path,
    shard_paths,
    why_not_pulled,
)
from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.published import pulled_model

from . import records

DRAFT = "draft"  # the one that comes with a model of its revision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        type=str.lower,
        choices=PUBLISHED,
        help="q2, draft, vision or another published file (default: list them)",
    )
    parser.add_argument(
        "--dir",
        metavar="FOLDER",
        help="where to download to (default: the last folder, or ~/.cache/dsv41-stream/models)",
    )
    parser.add_argument("--no-draft", action="store_true", help="fetch a model without its draft")
    parser.add_argument(
        "--remove", action="store_true", help="delete what `pull` downloaded under this name"
    )


def run(args: argparse.Namespace) -> None:
    if args.remove:
        _remove(args.name, args.dir)
    elif args.name is None:
        _list_files()
    else:
        _pull(args.name, args.dir, with_draft=not args.no_draft)


def _pull(name: str, folder: str | None, with_draft: bool) -> None:
    published = PUBLISHED[name]
    if published.trade:
        notice(published.trade)
    path = _fetch(published, folder)
    print(path, flush=True)
    if with_draft and _has_draft(published) and not pulled_drafts(published.revision):
        _pull_draft(path.parent)

    given = name if is_pulled(published) and pulled_path(published) == path else str(path)
    arguments = {
        "model": [] if pulled_model() == path else [given],
        "draft": [] if pulled_drafts(published.revision)[:1] == [path] else ["--draft", given],
        "encoder": ["--vision", given],
    }.get(published.role)
    then = "" if arguments is None else f" Now: {shlex.join(['dsv41-stream', 'run', *arguments])}"
    notice(f"The sha256 matches.{then}")


def _has_draft(published: Published) -> bool:
    return published.role == "model" and published.revision == PUBLISHED[DRAFT].revision


def _pull_draft(models_folder: Path) -> None:
    """Fetch the draft to the model's folder. If that fails, the model is still good."""
    notice("The model is ready. Its draft, which speeds up decoding, comes next (see --no-draft).")
    begun = pulled_path(PUBLISHED[DRAFT])
    folder = begun.parent if os.path.isfile(partial_path(begun)) else models_folder
    try:
        _fetch(PUBLISHED[DRAFT], str(folder))
    except StreamError as error:
        again = shlex.join(["dsv41-stream", "pull", DRAFT, "--dir", str(folder)])
        notice(f"{error}\nThe model runs without its draft. To fetch just that: {again}")


def _fetch(published: Published, folder: str | None) -> Path:
    from .download import fetch  # the hub's library takes long to import

    path = _location(published, folder)
    link = default_path(published)
    if path == link and link.is_symlink():  # the user wants the file itself here now
        link.unlink()
    if folder is None and link.is_symlink() and not path.parent.is_dir():
        raise InputError(
            f"This file was pulled to {path.parent}, which is not there now. Mount its drive, or "
            "name another folder with --dir."
        )
    fetch(published, path)
    return path


def _location(published: Published, folder: str | None) -> Path:
    """The path of the file, or of its first shard, given --dir."""
    if folder is None:
        return pulled_path(published)
    if folder == "":
        raise InputError("--dir is empty. Name a folder, or leave it out.")
    path = Path(os.path.expanduser(folder)).absolute() / published.file_name
    default = default_path(published)
    return default if path.parent.resolve() == default.parent.resolve() else path


def _remove(name: str | None, folder: str | None) -> None:
    if name is None:
        raise InputError("--remove needs a name. `dsv41-stream pull` lists what is pulled.")
    published = PUBLISHED[name]
    path = _location(published, folder)
    if not path.parent.is_dir() and why_not_pulled(name):
        notice(f"{path.parent} is not there now, so nothing in it is deleted.")
    try:
        removed = records.remove(published, path)
    except OSError as error:
        raise StreamError(f"{error.filename} could not be removed: {error.strerror}.") from error
    if not removed:
        raise InputError(f"`pull` has no record of downloading {name} to {path.parent}.")
    draft_is_needed = any(map(is_pulled, filter(_has_draft, PUBLISHED.values())))
    if _has_draft(published) and is_pulled(PUBLISHED[DRAFT]) and not draft_is_needed:
        notice(f"The draft is still there. To delete it too: dsv41-stream pull --remove {DRAFT}")


def _list_files() -> None:
    for name, published in PUBLISHED.items():
        first = pulled_path(published)
        paths = shard_paths(published, first)
        begun = list(filter(os.path.isfile, [*paths, *map(partial_path, paths)]))
        print(f"{name:<15}{format_size(published.total_size):>10}  {published.summary}")
        print(f"{'':<27}{published.repository.name}: {published.file_name}")
        if is_pulled(published):
            print(f"{'':<27}pulled: {first}")
        elif begun:
            percent = 100 * sum(map(os.path.getsize, begun)) // published.total_size
            print(f"{'':<27}{percent}% pulled: {begun[0]}")
    print("\nTo fetch one: dsv41-stream pull NAME [--dir FOLDER]")
    print("To delete it: dsv41-stream pull --remove NAME")
