"""Runs a Python program, and the Python processes that it starts, on the emulated GPU.

python tests/emulator SCRIPT [ARGUMENTS]
python tests/emulator -m MODULE [ARGUMENTS]
python tests/emulator dsv41-stream [ARGUMENTS]
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from emulator import disguise


def run(words):
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path[:2] = [os.getcwd()]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    script = words[0] if Path(words[0]).is_file() else shutil.which(words[0], path=folders)
    if not script:
        sys.exit(f"There is no script or command named {words[0]}.")
    sys.argv = [script, *words[1:]]
    sys.path[:2] = [str(Path(script).resolve().parent)]
    runpy.run_path(script, run_name="__main__")


def main(words):
    if words in ([], ["-m"], ["-h"], ["--help"]):
        sys.exit(__doc__)
    with tempfile.NamedTemporaryFile("r", prefix="emulator-findings-") as findings:
        os.environ.update(disguise.environment(findings.name))
        disguise.on_import()
        try:
            run(words)
        finally:
            # The program may have got over a failed launch, perhaps with other kernels.
            if count := len(findings.readlines()):
                sys.exit(f"The emulator stopped {count} launch(es) or call(s); see above.")


main(sys.argv[1:])
