"""Downloads a file from Hugging Face in order, from any offset.

`hf_hub_download` cannot do this job. It deletes its partial file when it fails or is interrupted.
Without Xet it also refuses files over 50 GB, which the hub serves over HTTP only in ranges. So this
sends range requests, using that library's URLs, login, proxy settings and errors.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from dsv41_stream.common.published import Published
from dsv41_stream.errors import StreamError

RANGE_BYTES = 32 << 20
CONNECTIONS = 4
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # outlasts the hub's 5-minute rate limit
FIRST_TRIES = 3  # of the first request, if its signed URL has expired
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


def _url_of(published: Published) -> str:
    name, commit = published.repository
    folder = published.hub_folder
    return hub.hf_hub_url(name, published.file_name, subfolder=folder, revision=commit)


def pinned_by_hub(published: Published) -> Published:
    """A file that has no pin, with the commit, size and sha256 that the hub gives for it now."""
    url = _url_of(published)
    try:
        found = hub.get_hf_file_metadata(url, library_name="dsv41-stream")
    except Exception as error:
        raise _failure(url, error) from error
    if not (found.commit_hash and found.size and re.fullmatch("[0-9a-f]{64}", found.etag or "")):
        raise StreamError(
            f"The hub gives no sha256 for {url}, so a download could not be verified. Check "
            "HF_ENDPOINT if you set it."
        )
    repository = published.repository._replace(commit=found.commit_hash)
    return published._replace(repository=repository, size=found.size, sha256=str(found.etag))


class _Range:
    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.size = size
        self.data = bytearray()  # what has arrived


class HubStream:
    """Range requests for one published file, with retries."""

    def __init__(self, published: Published, warn: Callable[[str], None]) -> None:
        self._size = published.size
        self._warn = warn
        self._stopping = threading.Event()
        self._url = _url_of(published)

    def check(self) -> None:
        """Raise at once if the hub cannot be reached, or does not have this file."""
        for tries_left in reversed(range(FIRST_TRIES)):
            try:
                self._request(_Range(0, 1))
                return
            except Exception as error:  # the hub's and its HTTP client's errors share no base
                if not (tries_left and _is_expired_url(error)):
                    raise _failure(self._url, error) from error

    def read(self, start: int, size: int) -> bytearray:
        """Fetch `size` bytes at the offset `start`."""
        wanted = _Range(start, size)
        self._fetch(wanted)
        return wanted.data

    def ranges(
        self, start: int, progress: Callable[[int], None]
    ) -> Generator[bytearray, None, None]:
        """Yield the file from `start` on. Close the generator to stop the requests.

        `progress` is called with the bytes of the file that have arrived.
        """
        waiting = deque(range(start, self._size, RANGE_BYTES))
        in_flight: deque[tuple[_Range, Future[None]]] = deque()
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            try:
                while waiting or in_flight:
                    while waiting and len(in_flight) < CONNECTIONS:
                        offset = waiting.popleft()
                        wanted = _Range(offset, min(RANGE_BYTES, self._size - offset))
                        in_flight.append((wanted, pool.submit(self._fetch, wanted)))
                    first, fetched = in_flight[0]
                    wait([fetched], timeout=0.2)
                    progress(first.start + sum(len(each.data) for each, _ in in_flight))
                    if fetched.done():
                        in_flight.popleft()
                        yield first.data  # even if the range failed: the bytes that came are good
                        fetched.result()
            finally:
                self._stopping.set()

    def _fetch(self, wanted: _Range) -> None:
        failures = 0  # since a byte last arrived
        while len(wanted.data) < wanted.size and not self._stopping.is_set():
            before = len(wanted.data)
            try:
                self._request(wanted)
            except Exception as error:
                if len(wanted.data) > before:
                    failures = 0
                if failures == len(RETRY_SECONDS) or _is_final(error):
                    raise _failure(self._url, error) from error
                if failures == 3:
                    self._warn(f"The download has stalled: {_cause(error)}. Still trying.")
                self._stopping.wait(RETRY_SECONDS[failures])
                failures += 1

    def _request(self, wanted: _Range) -> None:
        """Request the rest of the range. The hub redirects each request to a new signed URL."""
        span = f"{wanted.start + len(wanted.data)}-{wanted.start + wanted.size - 1}"
        headers = build_hf_headers(library_name="dsv41-stream")
        headers["Range"] = f"bytes={span}"
        headers["Accept-Encoding"] = "identity"
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", self._url, headers=headers, timeout=timeout) as reply:
            hub.hf_raise_for_status(reply)
            given = reply.headers.get("Content-Range", "no range")
            if given != f"bytes {span}/{self._size}":
                raise StreamError(f"bytes {span}/{self._size} were asked for, and {given!r} came")
            for chunk in reply.iter_bytes():
                wanted.data += chunk[: wanted.size - len(wanted.data)]
                if self._stopping.is_set():
                    return
        if len(wanted.data) < wanted.size:
            raise ConnectionError("the response ended early")


def _failure(url: str, error: Exception) -> StreamError:
    problem = egress_limit(error) or (
        f"{_cause(error)}. Check the network, and HF_TOKEN and HF_ENDPOINT if you set them."
    )
    return StreamError(
        f"{url} could not be fetched: {problem} The same command continues the download."
    )


def egress_limit(error: BaseException | None) -> str | None:
    """A message with the remedy, if the error is the hub's download limit (402). Else None."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError) or error.response.status_code != 402:
        return None
    said = "".join(filter(str.isprintable, error.server_message or ""))[:300]
    quoted = f": {said!r}" if said else ""
    return (
        f"Hugging Face's download allowance (its egress limit, 402) is used up{quoted}. "
        "It counts the last 30 days. Wait, or set HF_TOKEN to an account with a larger allowance."
    )


def _is_expired_url(error: Exception) -> bool:
    """Whether a signed URL has expired: a 403 from the CDN, and not from the hub itself."""
    if not isinstance(error, HfHubHTTPError):
        return False
    reply = error.response
    return reply.status_code == 403 and bool(reply.history) and "X-Error-Code" not in reply.headers


def _is_final(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code not in _WORTH_RETRYING and not _is_expired_url(error)
    return isinstance(error, StreamError)


def _cause(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    first_line = str(error).strip().partition("\n")[0]
    return first_line.rstrip(".") or type(error).__name__
