"""Serves the demo to real client libraries, and holds lm-eval's scores to `context.score`.

    check.py VENV/bin/python

`.ci/clients` makes VENV from requirements.txt, and runs this in a network namespace of its own.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from serving import serving

from dsv41_stream import Engine
from dsv41_stream.tools.demo import demo_model

TOLERANCE = 1e-4
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "TQDM_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def bring_up_loopback():
    """A new network namespace has only this interface, and it starts down."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through .ci/clients"
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


bring_up_loopback()
with (
    tempfile.TemporaryDirectory() as folder,
    Engine.open(demo_model(), context_length=2048, backend="cpu", threads=1) as engine,
):
    with serving(engine) as clients:
        command = [sys.argv[1], Path(__file__).with_name("libraries.py"), clients.url, folder]
        subprocess.run(command, env=QUIET | {"HOME": folder}, cwd=folder, check=True, timeout=900)
    scores = json.loads(Path(folder, "scores.json").read_text())
    differences = []
    for score in scores:
        start = len(engine.encode(score["context"]))
        with engine.context() as context:
            logprobs = context.score(engine.encode(score["context"] + score["continuation"]))
        differences.append(abs(float(logprobs[start - 1 :].sum()) - score["logprob"]))
print(f"{len(scores)} log-likelihoods differ from context.score by at most {max(differences):.1e}")
sys.exit(max(differences) > TOLERANCE)
