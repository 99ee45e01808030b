"""The chat, in a pseudo-terminal whose screen is emulated."""

import contextlib
import json
import re
import sys

import pexpect
import pyte
import pytest
from chatting import Script, wait_for
from picturing import image_part, png
from recordings import SAMPLES
from serving import serving

from dsv41_stream import Engine

COLUMNS = 60
READY = "\x1b[?2004h"  # the editor asks for bracketed pastes when it starts to read
PASTED = "def f(x):\n\treturn x\n/exit"


class Terminal:
    def __init__(self, child, folder):
        self.child = child
        self.folder = folder
        self.wait()

    def wait(self):
        """What the screen gained before the next prompt, with its lines joined."""
        self.child.expect_exact(READY)
        screen = pyte.Screen(COLUMNS, 200)
        pyte.Stream(screen).feed(self.child.before)
        self.lines = [line.rstrip() for line in screen.display]
        return " ".join(" ".join(self.lines).split())

    def enter(self, keys):
        self.child.send(keys + "\r")
        return self.wait()

    def said(self, role="user"):
        assert "Saved" in self.enter("/save my chat.json")
        messages = json.loads((self.folder / "my chat.json").read_text("utf-8"))["messages"]
        return [message["content"] for message in messages if message["role"] == role]

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        assert self.child.wait() == 0


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.ExitStack() as cleanup:

        def open_terminal(model, *flags):
            engine = ["--server", model] if isinstance(model, str) else [model, "--threads", 1]
            words = ["-m", "dsv41_stream", "run", *engine, "--ignore-eos", *flags]
            child = pexpect.spawn(
                sys.executable,
                list(map(str, words)),
                cwd=tmp_path,
                dimensions=(40, COLUMNS),
                encoding="utf-8",
                timeout=120,
            )
            child.delaybeforesend = None
            cleanup.callback(child.close, force=True)
            return Terminal(child, tmp_path)

        yield open_terminal


def test_a_paste_is_one_turn_and_history_outlives_the_run(start, narrow_granite, private_cache):
    chat = start(narrow_granite, "-n", 3)
    chat.enter("\x1b[200~" + PASTED.replace("\n", "\r") + "\x1b[201~")
    chat.enter(PASTED.replace("\n", "\r"))  # as a terminal without brackets sends it
    chat.enter("one\x1b\rtwo")
    chat.enter(" /help")
    chat.enter("/etc/hosts is empty")
    assert "There is no command /hlep" in chat.enter("/hlep")
    assert chat.said() == [PASTED, PASTED, "one\ntwo", " /help", "/etc/hosts is empty"]
    shown = chat.enter("/HELP")
    for command in ("/think", "/read FILE", "/save FILE", "/load FILE", "/stats", "/exit"):
        assert command in shown
    assert "Alt-Enter starts a new line. Up and Ctrl-R find what you typed before," in shown
    chat.enter("remember me")
    chat.leave("/exit\r")

    history = private_cache / "dsv41-stream" / "chat-history"
    assert history.stat().st_mode & 0o077 == 0 and " /help" not in history.read_text()
    history.write_text("\n# long ago\n+old\n" * 50_000 + history.read_text())
    chat = start(narrow_granite, "-n", 3)
    assert history.stat().st_size <= 256 << 10
    chat.child.expect_exact(">")
    chat.child.send("\x12remem")  # Ctrl-R
    chat.child.expect_exact("ber me")
    chat.child.send("\r")
    chat.enter("")
    assert chat.said() == ["remember me"]
    chat.leave("\x04")


def test_the_model_gets_the_conversation_as_the_commands_left_it(start, small, tmp_path):
    (tmp_path / "my notes.txt").write_text("café\r\n", "utf-16")
    chat = start(small, "-n", 6, "--temperature", 0)
    assert "Loaded 2 turns" in chat.enter(f"/load '{SAMPLES / 'chat-v1.json'}'")
    assert "No such file" in chat.enter("/read absent.txt")
    assert "not a saved chat" in chat.enter("/load my notes.txt")
    assert "not a saved chat" in chat.enter("/save my notes.txt")
    assert "Use /think off" in chat.enter("/think hard")
    chat.enter("/think OFF")
    chat.enter("/read my notes.txt")
    chat.enter("Why?")
    question = "my notes.txt:\n\ncafé\n\nWhy?"
    assert chat.said() == ["Grüße", "2+2?", question]

    turns = [("system", "Be brief."), ("user", "2+2?"), ("assistant", "4"), ("user", question)]
    messages = [{"role": role, "content": content} for role, content in turns]
    with Engine.open(small) as engine:
        options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "think": "off"}
        *pieces, end = engine.chat(messages, **options)
        answer = {"role": "assistant", "content": chat.said("assistant")[-1]}
        used = engine.count_tokens(
            [*messages, answer, {"role": "user", "content": ""}], think="off"
        )
    assert chat.said("assistant")[-1] == "".join(piece.text for piece in pieces) != ""
    stats = chat.enter("/stats")
    assert "3 turns" in stats and f"{end.prompt_tokens} tokens were prefilled" in stats
    assert f"in {used} of the context" in stats
    chat.enter("/reset")
    assert chat.said() == [] and chat.said("system") == ["Be brief."]


def test_retry_undo_and_system_with_a_running_server(start, small, monkeypatch):
    with Engine.open(small, context_length=256, threads=1) as engine, serving(engine) as server:
        script = Script(engine, monkeypatch)
        chat = start(server.url, "--think", "off")
        assert "no answer to retry" in chat.enter("/retry")
        assert "no message to take back" in chat.enter("/undo")
        chat.enter("/system Be brief.")
        for script.text, typed in [("A", "One?"), ("B", "Two?"), ("C", "/retry")]:
            chat.enter(typed)
        assert script.prompts[-1] == script.prompts[-2] and "Be brief." in script.prompt

        script.gate.clear()  # a retry that is stopped at once keeps the old answer
        chat.child.send("/retry\r")
        wait_for(lambda: len(script.prompts) == 4)
        chat.child.sendintr()
        chat.wait()
        script.gate.set()
        assert chat.said("assistant") == ["A", "C"]

        assert "The context is full" in chat.enter("1" * 240)
        chat.enter("/undo")
        assert "no system prompt" in chat.enter("/system off")
        chat.enter("Three?")
        assert chat.said() == ["One?", "Three?"] and "Be brief." not in script.prompt
        assert "2 turns, in" in chat.enter("/stats")


def test_a_full_context_offers_a_way_on_and_loses_nothing(start, narrow_granite):
    chat = start(narrow_granite, "-n", 4, "--context-length", 200, "--temperature", 0)
    questions = [digit * 60 for digit in "123"]
    chat.enter(questions[0])
    chat.enter(questions[1])
    assert "was not sent. /trim" in chat.enter(questions[2])
    assert chat.said() == questions[:2]
    assert re.search(r"Hidden from the model: .* tokens/s", chat.enter("/trim"))
    assert "The message is too long" in chat.enter("4" * 200)
    assert chat.said() == questions


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(start, narrow_granite):
    chat = start(narrow_granite, "--temperature", 0)
    for question in ("hello", "again"):
        chat.child.send(question + "\r")
        chat.child.expect_exact("\x1b[?2004l")  # the editor has let go of the terminal
        chat.child.expect(r"(?s).{200}")
        chat.child.sendintr()
        shown = chat.wait()
        assert "tokens/s" in shown and "context is full" not in shown
    chat.child.send("half a thought\x03")
    assert "Ctrl-D or /exit leaves" in chat.wait()
    assert chat.said() == ["hello", "again"] and all(chat.said("assistant"))
    chat.leave("\x04")


@pytest.mark.slow
def test_the_chat_fits_in_the_least_budget(start, small, cli):
    least = re.search(r"--mem-budget (\d+)M", cli("plan", small, "--mem-budget", "20M").stderr)[1]
    chat = start(small, "-n", 20, "--mem-budget", f"{least}M")
    peak = re.search(r"peak memory ([\d.]+) MiB", chat.enter("1" * 500))[1]
    print(f"{peak} of {least} MiB")
    assert float(peak) < int(least)


def test_an_image_goes_with_the_next_message_and_is_saved(start, small, encoder, tmp_path):
    (tmp_path / "my photo.png").write_bytes(png())
    (tmp_path / "notes.txt").write_text("words")
    terminal = start(small, "--vision", encoder, "-n", 2, "--think", "off")
    assert "not a JPEG" in terminal.enter("/image notes.txt")
    assert "takes 10 tokens" in terminal.enter("/image 'my photo.png'")
    terminal.enter("What is it?")
    terminal.enter("And now?")
    with_image = [image_part(png()), {"type": "text", "text": "What is it?"}]
    assert terminal.said() == [with_image, "And now?"]
    terminal.enter("/reset")
    assert "Loaded 2 turns" in terminal.enter("/load my chat.json")
    terminal.enter("Again")
    assert terminal.said() == [with_image, "And now?", "Again"]
