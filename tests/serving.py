"""The real server on a loopback socket, and clients for it."""

import contextlib
import http.client
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from dsv41_stream.server import ServerConfig, create_app
from dsv41_stream.server.loading import LoadingApp
from dsv41_stream.tools.serve.connections import listen, url_of
from dsv41_stream.tools.serve.http_server import HttpServer

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


class Clients:
    def __init__(self, url, key="none"):
        self.url = url
        self.port = urlsplit(url).port
        self.log = []
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=300)

    def chat(self, messages, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    @contextlib.contextmanager
    def sent(self, body, path=CHAT, method="POST", headers=None):
        """A plain connection, with the request on its way."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 120)) as link:
            link.request(method, path, body, headers or {})
            yield link

    def fetch(self, *arguments, **options):
        """The status, and the JSON."""
        with self.sent(*arguments, **options) as link:
            response = link.getresponse()
            return response.status, json.load(response)

    def post(self, path, **body):
        status, reply = self.fetch(body, path)
        assert status == 200, reply
        return reply

    def events(self, path, **body):
        """A stream's messages."""
        with self.sent(body | {"stream": True}, path) as link:
            lines = link.getresponse().read().split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def get(self, path):
        return self.fetch(None, path, "GET")

    def metrics(self):
        """Each value, by its name without the prefix and then its labels' values."""
        with self.sent(None, "/metrics", "GET") as link:
            families = text_string_to_metric_families(link.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {(s.name.removeprefix("dsv41_"), *s.labels.values()): s.value for s in samples}

    def close(self):
        self.openai.close()
        self.anthropic.close()


@contextlib.contextmanager
def server_log():
    """The lines that any server in this process logs meanwhile."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("dsv41_stream.server")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def serving(engine, **options):
    """The real server on a real socket, in a thread, so that a Script can stand behind it."""
    app = create_app(engine, **{"queue": 4, "max_body": 1 << 20, **options})
    with listen("127.0.0.1", 0) as listener, server_log() as log:
        server = HttpServer(LoadingApp(ServerConfig(), engine.config), drain=5)
        server.attach(app, engine)
        keys = options.get("api_keys", ())
        clients = Clients(url_of(listener), *keys[:1])
        clients.log = log
        clients.engine = engine
        with contextlib.closing(clients), server.running([listener]):
            yield clients


@contextlib.contextmanager
def serve_command(model, *flags):
    """`dsv41-stream serve`, which must exit with 0 on SIGTERM."""
    command = [sys.executable, "-m", "dsv41_stream"]
    command += ["serve", str(model), "--port", "0", "--threads", "1", *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")  # a pipe that nobody reads would fill, and stop the server
        with log.open("w") as out, subprocess.Popen(command, stderr=out) as process:
            try:
                while not (found := re.search(r"(http://\S+)/v1", log.read_text())):
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.05)
                signals = []
                with contextlib.closing(Clients(found[1])) as clients:
                    clients.pid = process.pid
                    clients.terminate = lambda number=signal.SIGTERM: signals.append(
                        os.kill(process.pid, number)
                    )
                    yield clients
                if not signals:
                    process.terminate()
                assert process.wait(60) == 0 and "Traceback" not in log.read_text(), log.read_text()
            finally:
                process.kill()
