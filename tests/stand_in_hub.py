"""A Hugging Face hub on loopback, with one file, which it serves as the real one serves a huge one:
by a redirect, and only in ranges."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandInHub(ThreadingHTTPServer):
    def __init__(self, path, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.resolve_path = path
        self.content = content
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

    def do_GET(self):
        hub = self.server
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.path == hub.resolve_path and hub.denial and hub.bytes_sent:
            self.answer(hub.denial[0], **hub.denial[1])
        elif self.path == hub.resolve_path:
            self.answer(302, Location=f"{hub.endpoint}/signed")
        elif self.path != "/signed":
            self.answer(404, X_Error_Code="EntryNotFound")
        elif not wanted:
            self.answer(400)
        elif not hub.honours_ranges:
            self.answer(200, len(hub.content))
            self.wfile.write(hub.content)
        else:
            self.send_range(int(wanted[1]), int(wanted[2]) + 1)

    def send_range(self, start, end):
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
        self.answer(206, end - start, Content_Range=f"bytes {start}-{end - 1}/{len(hub.content)}")
        self.wfile.write(hub.content[start:stop])
        self.close_connection = stop < end
