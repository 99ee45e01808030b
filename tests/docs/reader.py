"""A reader of the guide, who types each of its blocks into a folder of stand-ins.

`dsv41-stream` runs in this process, except for `serve`, and `curl` and the like run in bash. The
text is used as it stands, but for the three things in `Reader.localize`.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from unittest import mock

import third_parties
from manual import commands

from dsv41_stream.tools.cli import main
from dsv41_stream.tools.config_file import read_config

OURS = ("dsv41-stream", "scripts/start")  # tests/test_start_script.py runs the script itself
SHELL_PROGRAMS = ("cp", "curl", "openssl")


class Reader(contextlib.ExitStack):
    def __init__(self, page, publish, capfd):
        super().__init__()
        self.page = page
        self.python_names = {}
        self.address = None  # of the running server
        self._publish = publish  # puts a named file on the stand-in hub
        self._capfd = capfd
        self._server = self.enter_context(contextlib.ExitStack())
        self.enter_context(mock.patch.dict(os.environ))

    def localize(self, text):
        """Other drives become folders, and the server has a free port on loopback."""
        text = text.replace("/mnt/", f"{Path.cwd()}/mnt/").replace("0.0.0.0", "127.0.0.1")
        return text.replace("localhost:8000", self.address or "no-server-was-started.invalid")

    def follow(self, block):
        if block.language == "sh":
            for line in commands(block):
                self._type(self.localize(line))
            return
        text = self.localize(block.text)
        if block.language == "python":
            source = "\n" * (block.line - 1) + text  # a traceback then shows the page's line
            exec(compile(source, str(self.page), "exec"), self.python_names)
        elif block.language == "toml" and "mem_budget" in text:  # our own config file
            Path("config.toml").write_text(text)
            assert read_config(Path("config.toml"))
        else:
            parse = {"toml": tomllib.loads, "json": json.loads}[block.language]
            third_parties.use_config(parse(text))

    def _type(self, line):
        words = shlex.split(line, comments=True)
        is_export = words[0] == "export"
        words = words[is_export:]
        variables = {}
        while words and re.match(r"[A-Z0-9_]+=", words[0]):
            variables.update([words.pop(0).split("=", 1)])
        if is_export:
            assert not words, line
            os.environ.update(variables)
            return
        with mock.patch.dict(os.environ, variables):
            if words[0] in OURS:
                self._run_ours([os.path.expanduser(word) for word in words[1:]])
            elif words[0] in SHELL_PROGRAMS:
                strict = 'curl() { command curl --fail-with-body --noproxy "*" "$@"; }'
                subprocess.run(["bash", "-ec", f"{strict}; {line}"], check=True, timeout=300)
            else:
                third_parties.PROGRAMS[words[0]](*words[1:])

    def _run_ours(self, arguments):
        if arguments[0] == "serve":
            self._server.close()
            self.address = self._server.enter_context(_serving(arguments))
            return
        if arguments[0] == "pull" and arguments[1:]:
            self._publish(arguments[1])
        output = None
        if arguments[-2:-1] == [">"]:
            *arguments, _, output = arguments
        self._capfd.readouterr()
        with open("notes.txt") as stdin, mock.patch.object(sys, "stdin", stdin):
            status = main(arguments)
        printed = self._capfd.readouterr()
        assert status == 0, (arguments, printed)
        if output:
            Path(output).write_text(printed.out)


@contextlib.contextmanager
def _serving(arguments):
    """Yields the server's address. At the end it must exit with 0 on SIGTERM."""
    log = Path("server.log").absolute()
    command = [sys.executable, "-m", "dsv41_stream", *arguments, "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            while not (found := re.search(r"http://(\S+)/v1", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield found[1]
            server.terminate()
            assert server.wait(120) == 0 and "Traceback" not in log.read_text(), log.read_text()
        finally:
            server.kill()
