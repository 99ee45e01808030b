import json
import math
import os
import pty
import select
import subprocess
import sys

import numpy as np
import pytest

from dsv41_stream import Engine

GREEDY = "-n", 12, "--temperature", 0, "--ignore-eos", "--json"


def tokens_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["tokens"]


def test_raw_run_is_the_librarys_generation(cli, small):
    with Engine.open(small) as engine, engine.context() as context:
        prompt = engine.prefix + engine.encode("the rain")
        context.feed(prompt)
        want = list(context.generate(max_tokens=12, temperature=0, ignore_eos=True))
        text = engine.decode(want)
    done = cli(
        "run",
        "--raw",
        "-p",
        "the rain",
        "--cache-slots",
        6,
        *GREEDY,
        env={"DSV41_MODEL": str(small)},
    )
    report = json.loads(done.stdout)
    assert (report["tokens"], report["text"], report["prompt_tokens"]) == (want, text, len(prompt))
    assert report["expert_misses"] > 0 and report["bytes_read"] > 0
    assert all(figure in done.stderr for figure in ("tokens/s", "hit rate", "read", "peak memory"))


def test_a_prompt_comes_from_a_flag_a_file_or_stdin(cli, narrow_granite, tmp_path):
    file = tmp_path / "my prompt.txt"
    file.write_bytes("café\r\nau lait".encode("utf-16"))
    want = tokens_of(cli("run", narrow_granite, "-p", "café\nau lait", *GREEDY))
    assert tokens_of(cli("run", narrow_granite, "-f", file, *GREEDY)) == want
    assert tokens_of(cli("run", narrow_granite, *GREEDY, input="café\nau lait")) == want


def test_the_answer_goes_to_stdout_and_reasoning_to_stderr(cli, small):
    seeded = "run", small, "-p", "hello", "-n", 10, "--seed", 4
    direct = json.loads(cli(*seeded, "--think", "OFF", "--json").stdout)
    assert direct["text"] and not direct["reasoning"]
    assert cli(*seeded, "--think", "off").stdout == direct["text"].replace("\r", "\n") + "\n"
    assert cli(*seeded, "--think", "high").stdout == "\n"


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["-p", " "], "empty"),
        (["-f", "absent.txt"], "absent.txt"),
        (["-p", "a", "--temperature", "-1"], "temperature"),
        (["-p", "a", "--mem-budget", "96"], "96G"),
        (["-p", "a", "--mem-budget", "20M"], "least"),
        (["-p", "a b c d e f g h i j", "--context-length", "8"], "context"),
        (["-p", "a", "--raw", "--system", "b"], "--raw"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, small, flags, cause):
    done = cli("run", small, *flags)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_eval_gives_the_perplexity(cli, small, tmp_path):
    (tmp_path / "text").write_text(text := "the rain in spain stays mainly in the plain")
    with Engine.open(small) as engine:
        tokens = engine.prefix + engine.encode(text)
        logits = engine.context().feed(tokens, all_logits=True).astype(float)[:-1]
    surprise = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]]
    report = json.loads(cli("eval", small, "-f", tmp_path / "text", "--json").stdout)
    assert report == {"perplexity": pytest.approx(math.exp(surprise.mean())), "tokens": len(logits)}
    pieces = cli("eval", small, "-f", tmp_path / "text", "--context-length", 8, "--json")
    assert json.loads(pieces.stdout)["tokens"] == len(logits)


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(narrow_granite):
    master, terminal = pty.openpty()
    command = [sys.executable, "-m", "dsv41_stream", "run", narrow_granite, "--ignore-eos"]

    def wait_for(text=b"", size=0):
        seen = b""
        while text not in seen or len(seen) < size:
            assert select.select([master], [], [], 60)[0], seen
            seen += os.read(master, 4096)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(["setsid", "--ctty", "--wait", *command], **pipes) as chat:
        try:
            wait_for(b"> ")
            for _ in range(2):
                os.write(master, b"hello\n")
                wait_for(size=60)
                os.write(master, b"\x03")
                wait_for(b"]\r\n\r\n> ")
            os.write(master, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(master)
            os.close(terminal)


def test_only_the_reference_backend_imports_torch(small):
    code = (
        "import sys; from dsv41_stream.tools.cli import main; "
        f"main(['run', {str(small)!r}, '-p', 'a', '-n', '1', '--backend', 'cpu']); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_without_the_kernels_run_says_what_is_missing(small):
    code = (
        "import sys; sys.modules['dsv41_stream.runtime.backends._kernels'] = None; "
        "from dsv41_stream.tools.cli import main; "
        f"sys.exit(main(['run', {str(small)!r}, '-p', 'a', '-n', '1']))"
    )
    env = os.environ | dict.fromkeys(
        ("DSV41_BACKEND", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
    assert done.returncode == 0
    assert "reference" in done.stderr and "compiler" in done.stderr
