import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from narrow_granite import write_narrow_granite

from dsv41_stream.tools.synth import write_model

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Downloads stay where they are, although each test gets a cache folder of its own.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch spins, and crawls beside any other work
os.environ.pop("DSV41_MODEL", None)
os.environ["XDG_CONFIG_HOME"] = os.devnull  # so that no test finds the developer's config file
os.environ.pop("NOTIFY_SOCKET", None)  # that of the service which runs the tests
os.environ["DSV41_BACKEND"] = "cpu"  # also beside a GPU, which has tests of its own

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    yield folder
    for model in folder.glob("*.gguf"):
        model.unlink()


@pytest.fixture(scope="session")
def small(models):
    write_model(models / "small.gguf", "small")
    return models / "small.gguf"


@pytest.fixture(scope="session")
def encoder(models):
    """`small`'s, for images."""
    return write_model(models / "small-vision.gguf", "small", vision=True)


@pytest.fixture(scope="session")
def small_v4(models):
    return write_model(models / "small-v4.gguf", "v4-small")


@pytest.fixture(scope="session")
def deep(models):
    write_model(models / "deep.gguf", "deep")
    return models / "deep.gguf"


@pytest.fixture(scope="session")
def narrow_granite(models):
    write_narrow_granite(models / "granite.gguf")
    return models / "granite.gguf"


@pytest.fixture(scope="session")
def demo():
    from dsv41_stream.tools.demo import demo_model

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(_USER_CACHE))
        return demo_model()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "conformance").is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture(scope="session")
def cli():
    def run(*args, input=None, env=None):
        return subprocess.run(
            [sys.executable, "-m", "dsv41_stream", *map(str, args)],
            input=input or "",
            env=os.environ | (env or {}),
            capture_output=True,
            encoding="utf-8",
            timeout=1800,
        )

    return run
