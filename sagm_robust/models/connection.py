"""HTTP to the one server that the user named: time-outs, retries, a rate limit and the token."""

import ipaddress
import json
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

import urllib3

from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.extras import reason

TOKEN, TIMEOUT = "SAGM_ROBUST_TOKEN", "SAGM_ROBUST_TIMEOUT"
_PAUSES = (0.5, 1, 2, 4)  # seconds before each retry
_LONGEST_PAUSE = 60
_PASSING = (408, 429, 500, 502, 503, 504)
_MAX_REPLY = 2**27


class RefusedError(InputError):
    """The server understood the request and turned it down."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """Follows no redirect and uses no proxy, so the token and the images reach one host only."""

    def __init__(self, url: str, rate: float | None) -> None:
        # The URL goes into reports, so it may hold no secret, and is not repeated if it might.
        if re.search(r"[@?#\s]", url):
            raise InputError(f"A server's URL takes no password or query: put a token in {TOKEN}.")
        try:
            parts = urlsplit(url)
            self.origin = f"{parts.scheme}://{parts.netloc}"
            self._pool = urllib3.connection_from_url(self.origin)
            self._timeout = float(os.environ.get(TIMEOUT, 60))
        except ValueError as error:
            raise InputError(f"Check the server's URL and {TIMEOUT} ({reason(error)}).") from None
        require_positive(**{TIMEOUT: self._timeout})
        if not re.fullmatch(r"[!-~]*", _token()):
            raise InputError(f"{TOKEN} has spaces or other odd characters: give the bare token.")
        if _token() and parts.scheme != "https" and not _is_loopback(parts.hostname or ""):
            raise InputError(f"{TOKEN} would cross the network unencrypted: use an https URL.")
        self.path, self._rate, self._next = parts.path, rate, 0.0

    def request(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Any:
        """The JSON that a GET of `path`, or a POST of `body`, brings back."""
        headers = (headers or {}) | ({"Authorization": f"Bearer {_token()}"} if _token() else {})
        for pause in (*_PAUSES, None):
            self._wait_for_turn()
            try:
                reply = self._pool.urlopen(
                    "GET" if body is None else "POST", path, body, headers, retries=False,
                    redirect=False, timeout=self._timeout, preload_content=False,
                )  # fmt: skip
                content = reply.read(_MAX_REPLY)
            except urllib3.exceptions.HTTPError as error:
                problem, asked = hidden(str(error)), ""
            else:
                if reply.status not in _PASSING:
                    return self._parsed(path, reply.status, content)
                problem = _complaint(reply.status, content)
                asked = reply.headers.get("Retry-After", "")
            if pause is not None:
                time.sleep(min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause)
        raise ConnectionError(
            f"{self.origin} failed {len(_PAUSES) + 1} times ({problem}): "
            "check the server, then run the same command again."
        )

    def _parsed(self, path: str, status: int, content: bytes) -> Any:
        place = self.origin + path
        if 300 <= status < 400:
            raise InputError(f"{place} redirects, which is not followed: give the final URL.")
        if status >= 400:
            cure = f"check {TOKEN}" if status in (401, 403) else "check the URL and the images"
            raise RefusedError(f"{place} said {_complaint(status, content)}: {cure}.", status)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            raise InputError(f"{place} gave no JSON: is it an Open Inference server?") from None

    def _wait_for_turn(self) -> None:
        if self._rate:
            time.sleep(max(0, self._next - time.monotonic()))
            # Lightning's processes share the rate.
            self._next = time.monotonic() + int(os.environ.get("WORLD_SIZE", 1)) / self._rate


def hidden(text: str) -> str:
    """What a server said, fit for an error: servers may repeat the token that they were sent."""
    if token := _token():
        text = re.sub(r"\\*".join(map(re.escape, token)), "***", text)  # JSON may escape it
    return reason(text)


def _complaint(status: int, content: bytes) -> str:
    return hidden(f"{status} {content.decode(errors='replace')}")


def _token() -> str:
    return os.environ.get(TOKEN, "").strip()


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
