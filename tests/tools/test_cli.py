import io
import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main

GREEDY = "-n", 12, "--temperature", 0, "--ignore-eos", "--json"


@pytest.fixture
def verb(capsys, monkeypatch):
    """As `cli`, without the cost of a new process."""

    def run(*args, input=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
        status = main(list(map(str, args)))
        return subprocess.CompletedProcess(args, status, *capsys.readouterr())

    return run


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
    assert report["prefill_tok_s"] == pytest.approx(len(prompt) / report["prefill_seconds"])
    assert report["decode_tok_s"] == pytest.approx(
        report["decode_tokens"] / report["decode_seconds"]
    )
    assert 20 << 20 < report["peak_memory_bytes"] < 1 << 30
    hits = report["decode_expert_hits"]
    rate = hits / (hits + report["decode_expert_misses"])
    assert f"decode {report['decode_tok_s']:.1f} tokens/s, hit rate {rate:.1%}" in done.stderr


def test_a_prompt_comes_from_a_flag_a_file_or_stdin(verb, small, tmp_path):
    def answer(*flags, input=""):
        return tokens_of(verb("run", small, "--raw", *flags, *GREEDY, input=input))

    file = tmp_path / "my prompt.txt"
    file.write_bytes("café\r\nau lait".encode("utf-16"))
    want = answer("-p", "café\nau lait")
    assert answer("-f", file) == answer(input="café\nau lait") == want
    assert answer("-p", "tea", "-f", "-", input="milk") == answer("-p", "tea\n\nmilk") != want


@pytest.mark.parametrize(
    "command",
    [
        ["run", "-f", "FILE"],
        pytest.param(["run"], marks=pytest.mark.slow),
        pytest.param(["eval", "-f", "FILE"], marks=pytest.mark.slow),
    ],
    ids=["file", "stdin", "eval"],
)
def test_an_oversized_text_is_refused_inside_the_least_budget(verb, small, tmp_path, command):
    least = int(re.search(r"(\d+)M$", verb("plan", small, "--mem-budget", "1M").stderr)[1])
    path = tmp_path / "huge.txt"
    with path.open("w", encoding="utf-8") as file:
        file.write("🌍")  # Python then takes four bytes for every character
        file.writelines(["the rain in spain stays 1234567\n" * 32768] * 56)
    code = (
        "import sys; from dsv41_stream.tools import cli, startup; "
        "status = cli.main(sys.argv[1:]); print(startup.peak_memory()); sys.exit(status)"
    )
    words = [path if word == "FILE" else word for word in command]
    with path.open("rb") as file:
        done = subprocess.run(
            [sys.executable, "-c", code, *words, small, "--mem-budget", f"{least}M"],
            stdin=file,
            capture_output=True,
            text=True,
        )
    path.unlink()
    assert done.returncode == 2 and "long" in done.stderr and "tokens" in done.stderr
    assert int(done.stdout) < least << 20


def test_the_answer_goes_to_stdout_and_reasoning_to_stderr(verb, small):
    seeded = "run", small, "-p", "hello", "-n", 10, "--seed", 4
    direct = json.loads(verb(*seeded, "--think", "OFF", "--json").stdout)
    assert direct["text"] and not direct["reasoning"]
    assert verb(*seeded, "--think", "off").stdout == direct["text"] + "\n"
    reasoning = json.loads(verb(*seeded, "--think", "high", "--json").stdout)["reasoning"]
    done = verb(*seeded, "--think", "high")
    assert (done.returncode, done.stdout) == (0, "\n")
    starting_line, rest = done.stderr.split("\n", 1)
    assert starting_line.startswith("Device: ")
    assert reasoning.strip() and rest.startswith(reasoning)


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
def test_bad_input_exits_2_with_one_message(verb, small, flags, cause):
    done = verb("run", small, *flags)
    (message,) = [line for line in done.stderr.splitlines() if not line.startswith("Device: ")]
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in message


def test_eval_gives_the_perplexity(verb, small, tmp_path):
    (tmp_path / "text").write_text(text := "the rain in spain stays mainly in the plain")
    with Engine.open(small) as engine:
        tokens = engine.prefix + engine.encode(text)
        logits = engine.context().feed(tokens, all_logits=True).astype(float)[:-1]
    surprise = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), tokens[1:]]
    report = json.loads(verb("eval", small, "-f", tmp_path / "text", "--json").stdout)
    assert report == {"perplexity": pytest.approx(math.exp(surprise.mean())), "tokens": len(logits)}
    pieces = verb("eval", small, "-f", tmp_path / "text", "--context-length", 8, "--json")
    assert json.loads(pieces.stdout)["tokens"] == len(logits)


def test_a_prompt_on_cpu_imports_no_library_that_it_does_not_use(small):
    code = (
        "import sys; from dsv41_stream.tools.cli import main; "
        f"main(['run', {str(small)!r}, '-p', 'a', '-n', '1', '--backend', 'cpu', '--json']); "
        "sys.exit('torch' in sys.modules or 'prompt_toolkit' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert len(tokens_of(done)) == 1
