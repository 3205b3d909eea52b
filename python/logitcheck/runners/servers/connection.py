"""JSON over HTTP to one address, within limits. urllib3 is optional, so only this module imports it."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from logitcheck.errors import InputError, reason
from logitcheck.formats.responses.shapes import error_message, plain_line

_BUSY = (408, 409, 429, 502, 503, 504)
_LONGEST_WAIT = 120  # seconds, whatever Retry-After says
_BLOCK_BYTES = 2**20
_MESSAGE_CHARS = 300


class Refusal(InputError):
    """The server answered, but not with what was asked for."""


@contextmanager
def _deadline(seconds: float, interrupt: Callable[[], None]) -> Iterator[None]:
    """A socket's own timeout starts again with every byte, so a slow drip would never reach it."""
    is_late = threading.Event()

    def expire() -> None:
        is_late.set()
        with suppress(OSError, ValueError, RuntimeError):  # it has just ended by itself
            interrupt()

    timer = threading.Timer(seconds, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if is_late.is_set():
            raise TimeoutError


def _with_deadline(connection_class: Any, seconds: float) -> Any:
    class Punctual(connection_class):
        def getresponse(self) -> Any:
            with _deadline(seconds, partial(self.sock.shutdown, socket.SHUT_RDWR)):
                return super().getresponse()

    return Punctual


class Connection:
    """It follows no redirect and uses no proxy, so the key goes to `url` and nowhere else."""

    def __init__(
        self, url: str, api_key: str, *, timeout: float, retries: int, concurrency: int, max_reply_bytes: int
    ) -> None:
        try:
            import urllib3
        except ImportError as error:
            raise InputError("a server needs urllib3: pip install 'logitcheck[server]'") from error
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key has characters that an HTTP header cannot carry")
        self.url = _base_url(url)
        self._api_key, self._timeout, self._max_reply_bytes = api_key, timeout, max_reply_bytes
        self._failures = urllib3.exceptions
        self._pool = urllib3.PoolManager(
            maxsize=concurrency,
            block=True,
            timeout=timeout,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        )
        pool = self._pool.connection_from_url(self.url)
        pool.ConnectionCls = _with_deadline(pool.ConnectionCls, timeout)
        self._retry = urllib3.Retry(
            total=retries,
            read=min(retries, 1),  # for a pooled connection that the server has closed meanwhile
            allowed_methods=None,  # scoring changes nothing, so a POST may be repeated
            backoff_factor=0.25,
            backoff_jitter=0.1,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )

    def ask(self, path: str, body: dict[str, Any] | None = None, *, may_fail: bool = False) -> Any:
        """The parsed reply to a POST of `body`, or to a GET without one.

        Status 500 is retried, unless `may_fail` says that it is a usual answer to this request.
        """
        busy = _BUSY if may_fail else (*_BUSY, HTTPStatus.INTERNAL_SERVER_ERROR)
        status, data = self._exchange(path, body, self._retry.new(status_forcelist=busy))
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError) as error:
            if status == HTTPStatus.OK:
                raise Refusal(f"the reply from {path} is not JSON, or is cut off") from error
            reply = None
        if status == HTTPStatus.OK:
            return reply
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem = "refused the API key" if self._api_key else "wants an API key; set LOGITCHECK_API_KEY"
            raise InputError(f"the server {problem} (status {status})")
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            raise InputError(f"the server redirects {path} (status {status}); give the final URL")
        said = error_message(reply) or plain_line(data[:_BLOCK_BYTES].decode(errors="replace"))
        message = self.without_key(said)[:_MESSAGE_CHARS]
        kind = InputError if status in busy else Refusal
        raise kind(f"{path} gave status {status}{': ' if message else ''}{message}")

    def ask_if_served(self, path: str) -> dict[str, Any]:
        """The object that a GET gives, or an empty one."""
        try:
            reply = self.ask(path)
        except Refusal:
            return {}
        return reply if isinstance(reply, dict) else {}

    def without_key(self, text: str) -> str:
        """Servers quote the key in their messages."""
        return text.replace(self._api_key, "***") if self._api_key else text

    def _exchange(self, path: str, body: dict[str, Any] | None, retry: Any) -> tuple[int, bytearray]:
        method = "GET" if body is None else "POST"
        try:
            response = self._pool.request(
                method, self.url + path, json=body, retries=retry, redirect=False, preload_content=False
            )
            try:
                with _deadline(self._timeout, response.shutdown):
                    return response.status, self._read(response)
            except BaseException:
                response.close()  # what is left unread would pass for the next reply
                raise
            finally:
                response.release_conn()
        except TimeoutError as error:
            raise InputError(f"the reply took longer than {self._timeout:g} s") from error
        except self._failures.HTTPError as error:
            raise InputError(self._explained(getattr(error, "reason", None) or error)) from error

    def _read(self, response: Any) -> bytearray:
        data = bytearray()
        while len(data) + (response.length_remaining or 0) <= self._max_reply_bytes:
            if not (block := response.read1(_BLOCK_BYTES)):
                return data
            data += block
        raise InputError(f"the reply is larger than the limit of {self._max_reply_bytes:,} bytes")

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, self._failures.NewConnectionError):
            return f"cannot connect: {reason(error.__cause__ or error)}"
        if isinstance(error, self._failures.TimeoutError):
            return f"no answer within {self._timeout:g} s"
        if isinstance(error, self._failures.ProtocolError):
            return "the connection broke, and the reply is cut off"
        return reason(error)


def _base_url(url: str) -> str:
    """Its messages leave the URL out, since a wrong one may hold a secret."""
    try:
        parts = urlsplit(url.strip())
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise InputError("a server's URL looks like http://localhost:8000")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("a server's URL takes no user, password or query; put a key in LOGITCHECK_API_KEY")
    return parts.geturl().rstrip("/").removesuffix("/v1")
