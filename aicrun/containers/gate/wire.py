"""HTTP between a client, the gate and the engine.

A connection carries one request, and the engine is told to close it afterwards. So only that request is parsed, and
all that follows is moved as it comes: archives, terminals and event streams.
"""

import contextlib
import fcntl
import json
import os
import posixpath
import re
import select
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import IO, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import h11

from aicrun import fs, trace
from aicrun.containers.engine import Answer, connect
from aicrun.errors import Unreachable, UsageError

Headers = list[tuple[bytes, bytes]]
Peek = Callable[[IO[bytes]], None]  # reads as much of a request's body as it likes, while that is sent on
Streamed = contextlib.AbstractContextManager[tuple[Answer, Iterator[bytes]]]  # the head of an answer, and its body
_BULK, _BLOCK, _PIPE, _LONGEST_HEAD = 1 << 14, 1 << 16, 1 << 20, 1 << 20
_LINGER = 5
_FRAMING = (b"connection", b"content-length", b"transfer-encoding", b"expect")
_PREFIX = re.compile(r"^(/v[0-9][\w.-]*(?=/))?(/libpod(?=/))?")


class Reader:
    """A reader of exact amounts from a socket, beginning with what has been received already."""

    def __init__(self, link: socket.socket, received: bytes = b"") -> None:
        self._link, self._buffer = link, bytearray(received)

    def read(self, count: int) -> bytes:
        """Return that many bytes, or fewer at the end of the stream."""
        while len(self._buffer) < count and (block := self._link.recv(_BLOCK)):
            self._buffer += block
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    def read_through(self, end: bytes) -> bytes:
        while end not in self._buffer and len(self._buffer) < _LONGEST_HEAD and (block := self._link.recv(_BLOCK)):
            self._buffer += block
        return self.read(len(b"".join(self._buffer.partition(end)[:2])))


class _Upload:
    """A request's body as a file. The engine gets each block as it is received."""

    def __init__(self, http: h11.Connection, client: socket.socket, engine: socket.socket) -> None:
        self._http, self._client, self._engine, self._rest = http, client, engine, b""

    def read(self, size: int = _BLOCK, /) -> bytes:
        while not self._rest and self._http.their_state is h11.SEND_BODY:
            if (event := self._http.next_event()) is h11.NEED_DATA:
                self._engine.sendall(block := self._client.recv(_BLOCK))
                self._http.receive_data(block)
            elif isinstance(event, h11.Data):
                self._rest = bytes(event.data)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class Call:
    """One client's request. `path` and `query` may be changed before it is sent on."""

    def __init__(self, client: socket.socket, upstream: str) -> None:
        self.client, self.upstream = client, upstream
        self.is_answered = False
        self._http = h11.Connection(h11.SERVER, _LONGEST_HEAD)
        head = _next_event(self._http, client)
        if not isinstance(head, h11.Request):
            raise ConnectionResetError
        self._head = head
        self._body: bytes | None = None
        self.method = head.method.decode()
        target = urlsplit(re.sub("^/+", "/", head.target.decode()))
        # The engine decodes a path, and tidies it, before it looks for the route.
        whole = posixpath.normpath(re.sub("^/*", "/", unquote(target.path)))
        self.path = _PREFIX.sub("", whole)
        self.prefix = whole.removesuffix(self.path)
        self.query = parse_qsl(target.query, keep_blank_values=True)
        self._as_it_came = (self.path, list(self.query))

    @property
    def is_libpod(self) -> bool:
        return self.prefix.endswith("/libpod")

    @property
    def has_left(self) -> bool:
        """Whether the client has closed its connection. One that has only finished sending is still there."""
        poller = select.poll()
        poller.register(self.client, select.POLLHUP)
        return bool(poller.poll(0))

    def parameter(self, name: str) -> str:
        return next((value for key, value in self.query if key == name), "")

    def flag(self, name: str) -> bool:
        """Return whether a parameter is switched on."""
        return is_on(self.parameter(name))

    def header(self, name: str) -> str:
        """Return the value of a header whose name is given in lower case, or an empty string."""
        return next((value.decode("latin-1") for key, value in self._head.headers if key == name.encode()), "")

    def set_header(self, name: str, value: bytes) -> None:
        """Replace the header whose name is given in lower case."""
        head = self._head
        headers = [
            *(pair for pair in head.headers.raw_items() if pair[0].lower() != name.encode()),
            (name.encode(), value),
        ]
        self._head = h11.Request(
            method=head.method, target=head.target, headers=headers, http_version=head.http_version
        )

    def set_parameter(self, name: str, value: str | None) -> None:
        self.query = [pair for pair in self.query if pair[0] != name] + ([] if value is None else [(name, value)])

    def body(self) -> bytes:
        if self._body is None:
            if self._http.they_are_waiting_for_100_continue:
                self.client.sendall(self._http.send(h11.InformationalResponse(status_code=100, headers=[])))
            self._body = _read_body(self._http, self.client, fs.MAX_FILE)
        return self._body

    def replace_body(self, document: Any) -> None:
        self.body()
        self._body = json.dumps(document).encode()

    def send(self, document: Any = None) -> Answer:
        """Send the request to the engine, with any `document` in place of its own body, and return the whole answer."""
        body = self.body() if document is None else json.dumps(document).encode()
        return _exchange(self.upstream, self.method, self._target(), body, self._head.headers.raw_items())

    def answer(self, answer: Answer) -> None:
        """Send the client a whole answer."""
        self.is_answered = True
        headers = [*_unframed(answer.headers), (b"Connection", b"close")]
        if answer.status not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED):
            headers.append((b"Content-Length", b"%d" % len(answer.body)))
        head = h11.Response(status_code=answer.status, headers=headers, reason=HTTPStatus(answer.status).phrase)
        body = b"" if self.method == "HEAD" else answer.body
        self.client.sendall(self._http.send(head) + body)
        self._drain()

    def _drain(self) -> None:
        """Read the rest of the request. A client that is cut off would report a broken pipe, and not our answer."""
        if self._http.their_state is h11.SEND_BODY:
            self.client.shutdown(socket.SHUT_WR)
            self.client.settimeout(_LINGER)
            while self.client.recv(_BLOCK):
                pass

    def pass_on(self) -> None:
        """Send the request on unread, and move both streams until they end."""
        with connect(self.upstream) as engine:
            self.is_answered = True
            sender = self._start_sending(engine)
            _move(engine, self.client)
            sender.join()

    @contextlib.contextmanager
    def connected(self) -> Iterator[tuple[socket.socket, Reader]]:
        """Send the request's head on, and yield the engine's socket and all that the client sends after that."""
        with connect(self.upstream) as engine:
            self.is_answered = True
            engine.sendall(self._closing_head())
            yield engine, Reader(self.client, self._http.trailing_data[0])

    @contextlib.contextmanager
    def streamed(self, peek: Peek | None = None) -> Iterator[tuple[Answer, Iterator[bytes]]]:
        """Send the request on as it comes, and yield the head of the engine's answer and the blocks of its body."""
        http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        http.send(h11.Request(method=self.method, target="/", headers=[(b"Host", b"docker")]))

        def blocks() -> Iterator[bytes]:
            while isinstance(event := _next_event(http, engine), h11.Data):
                yield bytes(event.data)
            peeked.wait(_LINGER)

        with connect(self.upstream) as engine:
            peeked = threading.Event()
            self._start_sending(engine, peek, peeked)
            try:
                while not isinstance(head := _next_event(http, engine), h11.Response):
                    self.client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                yield Answer(head.status_code, headers=tuple(head.headers.raw_items())), blocks()
            finally:
                with trace.ignoring(OSError):  # The engine has hung up already.
                    engine.shutdown(socket.SHUT_RDWR)

    def stream(self, head: Answer, blocks: Iterable[bytes]) -> None:
        """Answer with a body of unknown length. If `blocks` fails, the client sees that the body is cut short."""
        self.is_answered = True
        http = h11.Connection(h11.SERVER)  # The other may still be reading the request, in another thread.
        http.receive_data(b"GET / HTTP/%s\r\nHost: docker\r\n\r\n" % self._head.http_version)
        http.next_event()
        headers = [*_unframed(head.headers), (b"Connection", b"close")]
        self.client.sendall(http.send(h11.Response(status_code=head.status, headers=headers)))
        for block in filter(None, blocks):
            self.client.sendall(http.send(h11.Data(block)))
        self.client.sendall(http.send(h11.EndOfMessage()))

    def _start_sending(
        self, engine: socket.socket, peek: Peek | None = None, peeked: threading.Event | None = None
    ) -> threading.Thread:
        def send() -> None:
            with trace.ignoring(OSError, h11.ProtocolError):  # The engine's answer tells of a broken upload.
                if peek:
                    peek(_Upload(self._http, self.client, engine))  # type: ignore[arg-type]
            if peeked:
                peeked.set()
            _move(self.client, engine)

        engine.sendall(self._closing_head() + self._http.trailing_data[0])
        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        return sender

    def _closing_head(self) -> bytes:
        """Return the request's head, which tells the engine to close the connection afterwards.

        That holds also where an upgrade is asked for: if the engine declines, it must not read a second request.
        """
        headers = self._head.headers.raw_items()
        if self._head.http_version != b"2.0":  # That is the preface of gRPC, for builds.
            upgrades = [
                value for name, value in headers if name.lower() == b"connection" and b"upgrade" in value.lower()
            ]
            headers = [header for header in headers if header[0].lower() != b"connection"]
            headers.append((b"Connection", b", ".join([*upgrades, b"close"])))
        first = b"%s %s HTTP/%s" % (self._head.method, self._target().encode(), self._head.http_version)
        return b"\r\n".join([first, *(b"%s: %s" % header for header in headers), b"", b""])

    def _target(self) -> str:
        if (self.path, self.query) == self._as_it_came:
            return self._head.target.decode()
        return f"{quote(self.prefix + self.path)}?{urlencode(self.query)}"


def is_on(value: str) -> bool:
    """Read a boolean parameter or filter as the engine does."""
    return value.lower() not in ("", "0", "no", "false", "none")


def _exchange(upstream: str, method: str, target: str, body: bytes, headers: Iterable[tuple[bytes, bytes]]) -> Answer:
    kept = [header for header in _unframed(headers) if header[0].lower() != b"host"]
    framing = [(b"Host", b"docker"), (b"Connection", b"close"), (b"Content-Length", b"%d" % len(body))]
    http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
    with connect(upstream) as engine:
        try:
            engine.sendall(http.send(h11.Request(method=method, target=target, headers=kept + framing)) + body)
            while not isinstance(head := _next_event(http, engine), h11.Response):
                pass  # an interim answer
            return Answer(head.status_code, _read_body(http, engine, fs.MAX_REPLY), tuple(head.headers.raw_items()))
        except (OSError, h11.RemoteProtocolError):
            raise Unreachable(f"the engine at {upstream} broke off its answer.") from None


def _next_event(http: h11.Connection, link: socket.socket) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(link.recv(1 << 16))
    return event


def _read_body(http: h11.Connection, link: socket.socket, most: int) -> bytes:
    body = bytearray()
    while isinstance(event := _next_event(http, link), h11.Data):
        body += event.data
        if len(body) > most:
            raise UsageError(f"a message to or from the engine is larger than the limit of {most >> 20} MiB.")
    return bytes(body)


def _unframed(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [header for header in headers if header[0].lower() not in _FRAMING]


def _move(source: socket.socket, sink: socket.socket) -> None:
    """Copy one direction of a connection, and pass its end on. A command's stdin ends long before its output does."""
    with trace.ignoring(OSError):  # A side that hangs up has ended the stream.
        while block := source.recv(_BLOCK):
            sink.sendall(block)
            if len(block) >= _BULK and hasattr(os, "splice"):
                _splice(source.fileno(), sink.fileno())
                break
    for link, direction in ((sink, socket.SHUT_WR), (source, socket.SHUT_RD)):
        with trace.ignoring(OSError):  # That side has hung up already.
            link.shutdown(direction)


def _splice(source: int, sink: int) -> None:
    """Copy to the end of the stream, within the kernel."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0), open(writer, "wb", buffering=0):
        with trace.ignoring(PermissionError):  # The user has many large pipes already.
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE)
        while waiting := os.splice(source, writer, _PIPE):
            while waiting:
                waiting -= os.splice(reader, sink, waiting)
