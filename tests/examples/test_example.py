"""examples/asyncio_host.py, run as its reader would."""

import contextlib
import json
import socket
import subprocess
import sys

from chatting import Answer, assistant, prose, user
from paths import ROOT

from dsv41_stream import Engine

EXAMPLE = ROOT / "examples/asyncio_host.py"


@contextlib.contextmanager
def connected(port):
    with socket.create_connection(("127.0.0.1", port), 60) as link, link.makefile("rw") as lines:
        yield lines


def hear(lines):
    text = ""
    while "text" in (line := json.loads(lines.readline())):
        text += line["text"]
    return text, line


def test_the_host_holds_several_conversations(small):
    questions = [prose(seed, 40) for seed in range(3)]
    options = {"think": "off", "temperature": 0, "max_tokens": 24}
    with Engine.open(small, threads=1) as engine:
        firsts = [Answer(engine.chat([user(question)], **options)).text for question in questions]
        history = [user(questions[0]), assistant(firsts[0]), user("More")]
        second = Answer(engine.chat(history, **options)).text
    command = [sys.executable, EXAMPLE, small, "--port", "0", "--max-tokens", "24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        try:
            port = int(host.stdout.readline().split()[-1])
            with connected(port) as one, connected(port) as two:
                with connected(port) as leaver:
                    for lines, question in zip((one, two, leaver), questions, strict=True):
                        print(question, file=lines, flush=True)
                assert [hear(one)[0], hear(two)[0]] == firsts[:2]
                print("More", file=one, flush=True)
                text, end = hear(one)
                assert text == second and end["reused"] >= 40
                host.terminate()
                assert (host.communicate(timeout=60)[1], host.returncode) == (b"", 0)
        finally:
            host.kill()
