"""The demo: a small trained MoE model, which runs when no other is named."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from dsv41_stream.common.atomic import settle
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.errors import StreamError
from dsv41_stream.tools.common.console import Progress, notice

NAME = "granite-3.1-1b-a400m-instruct"
REPOSITORY = f"ibm-granite/{NAME}"
REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def demo_path() -> Path:
    """Where the converted demo is, or will be."""
    return cache_folder() / f"{NAME}-{REVISION[:8]}-Q8_0.gguf"


def demo_model() -> Path:
    """Return the demo's GGUF, downloading and converting it on first use."""
    path = demo_path()
    if path.is_file():
        return path
    from .converter import convert

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("a")
    except OSError as error:
        raise StreamError(
            f"{path.parent}: {error.strerror}. Set XDG_CACHE_HOME to a folder you can write to."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            notice("Waiting for another process that is preparing the demo model.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # a file system without locks: at worst both convert, and either result is whole
        if not path.is_file():
            folder = download(then=f" It is converted once, to {path} (1.3 GiB).")
            with Progress("Converting", "B") as progress:
                convert(folder, path, name=NAME, progress=progress)
    return path


def download(then: str = "") -> Path:
    """Download the demo's safetensors if needed, and return their folder.

    `then` is added to the notice, to say what happens next.
    """
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # its buffers would outgrow a small budget
    import huggingface_hub as hub

    from dsv41_stream.tools.pull.hub_stream import egress_limit

    cached = [hub.try_to_load_from_cache(REPOSITORY, name, revision=REVISION) for name in FILES]
    if all(isinstance(path, str) for path in cached):
        folder = Path(str(cached[0])).parent
        notice(f"Using the demo model, {REPOSITORY}, from {folder}.{then}")
        return folder
    notice(
        f"Downloading the demo model, {REPOSITORY} (2.5 GiB, Apache 2.0), from Hugging Face "
        f"to {hub.constants.HF_HUB_CACHE}.{then}"
    )
    repository_folder = f"models--{REPOSITORY.replace('/', '--')}"
    try:
        with _uncached(Path(hub.constants.HF_HUB_CACHE, repository_folder)):
            paths = [hub.hf_hub_download(REPOSITORY, name, revision=REVISION) for name in FILES]
    except Exception as error:  # of the hub, its HTTP client or the disk, which share no base
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0].rstrip(".")
        problem = egress_limit(error) or (
            f"{cause}. Check the network and the free disk space and retry, or name a GGUF file."
        )
        raise StreamError(f"The demo model could not be downloaded: {problem}") from error
    return Path(paths[0]).parent


@contextlib.contextmanager
def _uncached(folder: Path) -> Iterator[None]:
    """Keep what is written under `folder` out of the page cache, which counts in the budget."""
    done = threading.Event()

    def sweep() -> None:
        last = False
        while not last:
            last = done.wait(0.1)
            for path in folder.glob("blobs/*"):
                with contextlib.suppress(OSError), path.open("rb") as file:  # it may be renamed
                    settle(file)

    sweeper = threading.Thread(target=sweep, daemon=True)
    sweeper.start()
    try:
        yield
    finally:
        done.set()
        sweeper.join()
