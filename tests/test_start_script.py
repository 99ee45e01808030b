"""`scripts/start` on a stand-in project, with tiny stand-in wheels on a local index."""

import os
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pip
import pytest

pytestmark = pytest.mark.slow
ROCM = "2.13.0+rocm10.0.0"
# What the stand-in `dsv41-stream` prints: the builds that it can import.
PROGRAM = """
import importlib, importlib.util
def main():
    names = [name for name in ("torch", "triton", "device") if importlib.util.find_spec(name)]
    print(*(importlib.import_module(name).BUILD for name in names))
"""
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BUILD_BACKEND = """
import glob, shutil
def build_editable(folder, *args, **kwargs):
    [wheel] = glob.glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel
"""


def wheel(folder, name, version, files, metadata=""):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    files = {path.replace("INFO", f"{stem}.dist-info"): text for path, text in files.items()}
    files[f"{stem}.dist-info/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
    )
    files[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
    files[f"{stem}.dist-info/RECORD"] = ""
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)


def publish(index, name, version, metadata="", module=None):
    files = {f"{module or name}/__init__.py": f"BUILD = '{name}-{version}'"}
    wheel(index / name, name, version, files, metadata)


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexes")
    extras = "Requires-Dist: triton==3.8.0+rocm\n"
    for gpu in ("gfx1151", "gfx1201"):
        extras += f"Provides-Extra: device-{gpu}\nRequires-Dist: {gpu}; extra == 'device-{gpu}'\n"
        publish(folder / "amd", gpu, "1", module="device")
    publish(folder / "amd", "torch", ROCM, extras)
    publish(folder / "amd", "triton", "3.8.0+rocm")
    for torch, triton in [("2.13.0", "3.7.1"), ("2.14.1", "3.8.0"), ("2.15.0", "3.9.0")]:
        publish(folder / "default", "torch", torch, f"Requires-Dist: triton=={triton}\n")
        publish(folder / "default", "triton", triton)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def bare_python(folder):
    """Returns its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return next(folder.glob("lib/*/site-packages"))


class Machine:
    def __init__(self, folder, indexes):
        self.folder = folder
        self.clone = folder / "my clone"
        shutil.copytree(Path(__file__).parents[1] / "scripts", self.clone / "scripts")
        self.write("my clone/pyproject.toml", PYPROJECT)
        self.write("my clone/backend.py", BUILD_BACKEND)
        self.write("my clone/setup.py", "")
        self.write("my clone/runtime/backends/csrc/module.c", "")
        self.write("my clone/expert_store/csrc/module.c", "")
        self.builds("_kernels")
        self.users_packages = bare_python(folder / "python")
        packages = bare_python(self.clone / ".venv")  # with our pip, which saves seconds
        (packages / "pip").symlink_to(Path(pip.__file__).parent)
        self.write("my clone/.venv/bin/pip", "").chmod(0o755)
        self.nvidia(None)
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.defpath}",
            "PYTHON": str(folder / "python/bin/python"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{indexes}/default",
            "DSV41_ROCM_INDEX": f"{indexes}/amd",
            "DSV41_KFD_NODES": str(folder / "nodes"),
        }

    def builds(self, extension):
        files = {
            "dsv41_stream/__init__.py": PROGRAM,
            f"dsv41_stream/runtime/backends/{extension}.py": "",
            "INFO/entry_points.txt": "[console_scripts]\ndsv41-stream = dsv41_stream:main",
        }
        wheel(self.clone, "dsv41-stream", "1", files)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def amd(self, *versions):
        for node, version in enumerate([0, *versions]):
            self.write(f"nodes/{node}/properties", f"simd_count 80\ngfx_target_version {version}\n")

    def nvidia(self, answer):
        body = f"echo '{answer}'" if answer else "exit 9"
        self.write("bin/nvidia-smi", f"#!/bin/sh\n{body}\n").chmod(0o755)

    def refusal(self, **variables):
        command = [self.clone / "scripts/start"]
        done = subprocess.run(command, env=self.env | variables, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "")
        return done.stderr.splitlines()[-1]

    def start(self, **variables):
        """The builds that the program finds, and what the script said."""
        command = [self.clone / "scripts/start"]
        done = subprocess.run(command, env=self.env | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split(), done.stderr


@pytest.fixture
def machine(tmp_path, indexes):
    return Machine(tmp_path, indexes)


def test_a_strix_halo_gets_amds_wheel_and_hears_of_it_first(machine):
    machine.amd(120001, 110501)
    machine.nvidia("9.0, 580.95.05")
    builds, said = machine.start()
    assert builds == [f"torch-{ROCM}", "triton-3.8.0+rocm", "gfx1151-1"]
    assert said.startswith(f"Found an AMD gfx1151. Installing torch {ROCM}")
    assert machine.start() == (builds, "")


def test_no_torch_is_installed_until_there_is_a_gpu_that_it_serves(machine):
    assert machine.start()[0] == []
    machine.amd(100306)
    builds, said = machine.start()
    assert not builds and "(gfx1036), which is not supported" in said
    machine.nvidia("8.9, 570.1")
    builds, said = machine.start()
    assert not builds and "driver 580" in said
    machine.nvidia("12.0, 580.95.05")
    assert machine.start(DSV41_BACKEND="cpu") == ([], "")
    builds, said = machine.start()
    assert builds == ["torch-2.14.1", "triton-3.8.0"]
    assert said.startswith("Found an NVIDIA GPU")


def test_a_failed_install_is_no_stop_and_a_later_torch_is_found_and_kept(machine, indexes):
    machine.amd(120001)
    builds, said = machine.start(DSV41_ROCM_INDEX=f"{indexes}/absent")
    assert not builds and "AMD gfx1201" in said and "the GPU stays unused" in said
    (machine.users_packages / "torch").mkdir()
    (machine.users_packages / "torch/__init__.py").write_text("BUILD = 'mine'")
    builds, said = machine.start()
    assert builds == ["mine"] and "Using the torch in" in said
    assert machine.start() == (["mine"], "")


def test_a_python_too_new_for_amds_torch_is_refused_or_passed_over(machine):
    machine.amd(110501)
    as_3_15 = "import sys; sys.version_info = (3, 15, 0, 'final', 0)"
    new = machine.write("new/sitecustomize.py", as_3_15).parent
    assert "no wheel for Python 3.15. Install python3.14" in machine.refusal(PYTHONPATH=str(new))

    real = machine.env.pop("PYTHON")
    made = (machine.clone / ".venv").rename(machine.folder / "made")
    machine.write("bin/python3", f'#!/bin/sh\nPYTHONPATH={new} exec {real} "$@"').chmod(0o755)
    older = f'#!/bin/sh\n[ "$1" = -m ] && exec mv {made} "$3"\nexec {real} "$@"'
    machine.write("bin/python3.14", older).chmod(0o755)
    builds, said = machine.start()
    assert f"torch-{ROCM}" in builds and said.startswith("Using python3.14")


def test_a_torch_that_lacks_libatomic_stops_the_start_until_it_loads(machine):
    machine.amd(110501)
    torch = machine.users_packages / "torch/__init__.py"
    machine.write(torch, "raise ImportError('libatomic.so.1: cannot open shared object file')")
    assert "Install libatomic1" in machine.refusal()
    torch.write_text("BUILD = 'mine'")
    assert machine.start()[0] == ["mine"]


def test_a_changed_c_source_or_version_is_installed_again(machine):
    def installs():
        return "Installing into" in machine.start()[1]

    assert installs() and not installs()
    source = machine.write("my clone/streamer/a/deep/folder/csrc/more/kernel.h", "int x;")
    assert installs()
    source.unlink()  # as when an earlier commit is checked out
    assert installs()
    machine.write("my clone/pyproject.toml", PYPROJECT + '[tool.x]\nversion = "2"\n')
    assert installs()


def test_an_install_without_a_compiler_stops_and_is_tried_again(machine):
    machine.builds("nothing")
    assert "C compiler" in machine.refusal()
    machine.builds("_kernels")
    builds, said = machine.start()
    assert not builds and "Installing into" in said
