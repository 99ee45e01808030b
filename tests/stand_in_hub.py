"""A Hugging Face hub on loopback, which serves files as the real one serves a huge one:
by a redirect, and only in ranges."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandInHub(ThreadingHTTPServer):
    def __init__(self, path, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.resolve_path = path
        self.content = content
        self.others = {}  # the contents of further files, by their paths
        self.commit = "c0" * 20  # what a HEAD request says that any revision is
        self.cuts = set()  # offsets at which a connection breaks, once each
        self.refusals = []  # statuses for the next requests, but for the first byte's
        self.denial = None  # the status and headers that replace the redirects after the first
        self.wall = None  # no byte from this offset on is ever sent
        self.at_wall = threading.Event()
        self.honours_ranges = True
        self.bytes_sent = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that hangs up is no fault here."""

    def content_at(self, path):
        return self.content if path == self.resolve_path else self.others.get(path)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def answer(self, status, length=0, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_HEAD(self):
        content = self.server.content_at(self.path)
        if content is None:
            return self.answer(404, X_Error_Code="EntryNotFound")
        self.answer(
            302,
            Location=f"http://localhost:{self.server.server_port}/signed{self.path}",
            X_Repo_Commit=self.server.commit,
            X_Linked_Size=str(len(content)),
            X_Linked_Etag=f'"{hashlib.sha256(content).hexdigest()}"',
        )

    def do_GET(self):
        hub = self.server
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        is_signed = self.path.startswith("/signed/")
        content = hub.content_at(self.path.removeprefix("/signed"))
        if content is None:
            self.answer(404, X_Error_Code="EntryNotFound")
        elif not is_signed and hub.denial and hub.bytes_sent:
            self.answer(hub.denial[0], **hub.denial[1])
        elif not is_signed:
            self.answer(302, Location=f"{hub.endpoint}/signed{self.path}")
        elif not wanted:
            self.answer(400)
        elif not hub.honours_ranges:
            self.answer(200, len(content))
            self.wfile.write(content)
        else:
            self.send_range(content, int(wanted[1]), int(wanted[2]) + 1)

    def send_range(self, content, start, end):
        hub = self.server
        stop = end
        with hub.lock:
            if hub.refusals and end > 1:
                return self.answer(hub.refusals.pop())
            if cuts := [cut for cut in hub.cuts if start <= cut < end]:
                stop = min(cuts)
                hub.cuts.remove(stop)
            if hub.wall is not None and hub.wall < stop:
                stop = max(hub.wall, start)
                hub.at_wall.set()
            hub.bytes_sent += stop - start
        self.answer(206, end - start, Content_Range=f"bytes {start}-{end - 1}/{len(content)}")
        self.wfile.write(content[start:stop])
        self.close_connection = stop < end
