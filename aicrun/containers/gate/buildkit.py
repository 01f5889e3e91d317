"""Follow a connection to the engine's BuildKit, which buildx and compose use in place of `POST /build`.

It is gRPC over HTTP/2. The gate holds a build back until its tags are in place, its export until no other job exports
the same tag, and its result until that is pinned.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import hpack
from google.protobuf import empty_pb2, unknown_fields
from hyperframe.frame import ContinuationFrame, DataFrame, Frame, HeadersFrame, RstStreamFrame

from aicrun import fs, messages, trace
from aicrun.containers import daemon
from aicrun.containers.gate.wire import Call, Reader
from aicrun.containers.images import pruning
from aicrun.containers.images.job_images import JobImages, TagUse
from aicrun.errors import Refusal, describe

_PREFACE = b"SM\r\n\r\n"  # the end of what a client sends first
_BUILD, _PRUNE = "/moby.buildkit.v1.Control/Solve", "/moby.buildkit.v1.Control/Prune"
_READ_DOCKERFILE = "/moby.buildkit.v1.frontend.LLBBridge/Solve"  # buildx calls this while its build is open
_EXPORT = "/moby.buildkit.v1.frontend.LLBBridge/Return"  # and then this, upon which BuildKit exports the result
_REF = 1  # a field of a build's request, which the two calls above give in a header
_ENTITLEMENTS = 9  # a field of a build's request: what --allow has granted
_FRONTEND = 6  # a field of a build's request. With it, that request itself reads the Dockerfile, and exports
_EVALUATE = b"\x70\x01"  # a field with which reading the Dockerfile also runs its steps. Otherwise the export does
_PRUNE_NOTHING = b"\0\0\0\0\x0a" + b"\x0a\x08id==none"  # a request whose one field is a filter that nothing matches
_MOST_THREADS = 256
Fields = dict[int, list[bytes]]


def follow(call: Call, job: JobImages) -> None:
    """Relay the connection until either side ends it."""
    with call.connected() as (engine, from_client), ThreadPoolExecutor(_MOST_THREADS) as threads:
        connection = _Connection(call.client, engine, job, threads)
        threads.submit(connection.send_requests, from_client)
        connection.send_replies(is_upgrade=call.method == "POST")


def fields_of(message: bytes) -> Fields:
    """Return the strings and inner messages of a protobuf message, by their field's number."""
    found: Fields = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):  # type: ignore[attr-defined]
        if isinstance(field.data, bytes):
            found.setdefault(field.field_number, []).append(field.data)
    return found


def tags_to_export(request: Fields) -> list[str] | None:
    """Return the tags that a Solve request asks for, or None if its result is no image of this engine."""
    exporters = [(request.get(3), request.get(4))]  # before BuildKit 0.13 there was only one
    exporters += [(inner.get(1), inner.get(2)) for inner in map(fields_of, request.get(13, ()))]
    images = [_as_map(attributes) for kind, attributes in exporters if kind in ([b"moby"], [b"image"])]
    stored = [image for image in images if image.get("store") != "false"]
    return [name for image in stored for name in image.get("name", "").split(",") if name] if stored else None


def allows_gpus(request: Fields) -> bool:
    """Return whether the steps of a build may ask for GPUs by their CDI names, with `RUN --device`."""
    granted = (entitlement.partition(b"=") for entitlement in request.get(_ENTITLEMENTS, ()))
    return any(kind == b"device" and (b"gpu" in name or not name) for kind, _, name in granted)


def _with_evaluation(frame: DataFrame) -> bytes:
    """Return frames that begin the same request as this one does, and ask to run the build's steps at once."""
    length = int.from_bytes(frame.data[1:5], "big") + len(_EVALUATE)
    start = DataFrame(frame.stream_id, frame.data[:1] + length.to_bytes(4, "big") + _EVALUATE)
    return start.serialize() + DataFrame(frame.stream_id, frame.data[5:], flags=frame.flags).serialize()


def _as_map(entries: list[bytes] | None) -> dict[str, str]:
    pairs = map(fields_of, entries or ())
    return {pair.get(1, [b""])[0].decode(): pair.get(2, [b""])[0].decode(errors="replace") for pair in pairs}


def _frames(reader: Reader) -> Iterator[tuple[Frame, bytes]]:
    """Yield each frame, and the bytes that it came as."""
    while len(head := reader.read(9)) == 9:
        frame, length = Frame.parse_frame_header(memoryview(head))
        frame.parse_body(memoryview(body := reader.read(length)))
        yield frame, head + body


class _Calls:
    """The calls on one direction of a connection, by their streams."""

    def __init__(self) -> None:
        self.methods: dict[int, str] = {}
        self.refs: dict[int, bytes] = {}  # of the builds that they are part of
        self._headers, self._block = hpack.Decoder(fs.MAX_FILE), b""
        self._messages: dict[int, bytes] = {}

    def note_method(self, frame: Frame) -> None:
        if isinstance(frame, HeadersFrame | ContinuationFrame):
            self._block += frame.data
            if "END_HEADERS" in frame.flags:
                headers = dict(self._headers.decode(self._block, raw=True))
                self.methods[frame.stream_id] = headers.get(b":path", b"").decode()
                self.refs[frame.stream_id] = headers.get(b"buildkit-controlapi-buildid", b"")
                self._block = b""

    def message_ending_with(self, frame: Frame) -> Fields | None:
        """Return the one message of a unary call, if this frame completes it."""
        if not isinstance(frame, DataFrame):
            return None
        data = self._messages.pop(frame.stream_id, b"") + frame.data
        if len(data) < 5 + int.from_bytes(data[1:5], "big"):
            self._messages[frame.stream_id] = data
            return None
        return fields_of(data[5:])


class _Build(NamedTuple):
    ref: bytes
    tags: list[str] | None
    use: Future[TagUse]
    held: contextlib.ExitStack
    ended: threading.Event


class _Connection:
    """One client's connection to BuildKit, with the builds that are open on it."""

    def __init__(self, client: socket.socket, engine: socket.socket, job: JobImages, threads: ThreadPoolExecutor):
        self.client, self.engine, self.job, self.threads = client, engine, job, threads
        self._builds: dict[int, _Build] = {}  # by their streams
        self._tags: set[str] = set()  # of all its builds, ended or not
        self._held_back: dict[int, list[bytes]] = {}
        self._sending = threading.Lock()

    def send_requests(self, reader: Reader) -> None:
        calls = _Calls()
        with self._ending_on_trouble():
            self.engine.sendall(reader.read_through(_PREFACE))
            for frame, raw in _frames(reader):
                calls.note_method(frame)
                stream = frame.stream_id
                if not (isinstance(frame, DataFrame) and frame.data):
                    self._send(frame, raw)
                    continue
                method = calls.methods.get(stream)
                if method == _PRUNE and pruning.spares(self.job, pruning.BUILD_CACHE):
                    raw = DataFrame(stream, _PRUNE_NOTHING, flags=frame.flags).serialize()
                request = calls.message_ending_with(frame) if method == _BUILD else None
                if request is not None:
                    build = self._begin(stream, request)
                    if _FRONTEND in request:
                        self._hold_back(stream, build, exports=True)
                elif method in (_READ_DOCKERFILE, _EXPORT) and (found := self._build_of(calls.refs.pop(stream, None))):
                    self._hold_back(stream, found, exports=method == _EXPORT)
                    if method == _READ_DOCKERFILE and found.tags and daemon.has_containerd_store(self.job.store.engine):
                        raw = _with_evaluation(frame)  # so that only the export takes turns, and not the whole build
                self._send(frame, raw)
        with trace.ignoring(OSError):  # The engine has hung up already.
            self.engine.shutdown(socket.SHUT_RDWR)

    def send_replies(self, *, is_upgrade: bool) -> None:
        reader, calls = Reader(self.engine), _Calls()
        with self._ending_on_trouble():
            if is_upgrade:
                self.client.sendall(head := reader.read_through(b"\r\n\r\n"))
                while b" 101 " not in head[:16] and (block := reader.read(1)):
                    self.client.sendall(block)
            for frame, raw in _frames(reader):
                if frame.stream_id in self._builds:
                    result = calls.message_ending_with(frame)
                    if result is not None or isinstance(frame, RstStreamFrame) or "END_STREAM" in frame.flags:
                        self._finish(frame.stream_id, result or {})
                self.client.sendall(raw)
        self._hang_up()
        for stream in list(self._builds):
            with trace.ignoring(Exception):  # The client has gone, and every build must still let its tags go.
                self._finish(stream, {})

    def _begin(self, stream: int, request: Fields) -> _Build:
        if allows_gpus(request) and len(self.job.owner.context.allocation.gpus) < self.job.owner.machine.total:
            raise Refusal(
                "`--allow device` lets a build open other jobs' GPUs, and aicrun cannot fence its steps.",
                "Run that step with `docker run`, or allow only other devices by name: --allow device=NAME.",
            )
        tags, held = tags_to_export(request), contextlib.ExitStack()
        use = self.threads.submit(self._use_tags, tags, held)
        self._builds[stream] = build = _Build(request.get(_REF, [b""])[0], tags, use, held, threading.Event())
        self._tags |= set(tags or ())
        held.callback(build.ended.set)
        return build

    def _build_of(self, ref: bytes | None) -> _Build | None:
        return next((build for build in list(self._builds.values()) if build.ref == ref), None)

    def _hold_back(self, stream: int, build: _Build, *, exports: bool) -> None:
        """Make a call wait for its build's tags. No other calls may wait, since BuildKit gives them 3 s to arrive."""
        with self._sending:
            self._held_back[stream] = []
        self.threads.submit(self._release, stream, build, exports)

    def _send(self, frame: Frame, raw: bytes) -> None:
        with self._sending:
            if isinstance(frame, DataFrame) and frame.stream_id in self._held_back:
                self._held_back[frame.stream_id].append(raw)
            else:
                self.engine.sendall(raw)

    def _use_tags(self, tags: list[str] | None, held: contextlib.ExitStack) -> TagUse:
        if tags is not None:
            self.job.prepare_to_pin()
        return held.enter_context(self.job.use_tags(writes=tags or (), reads=lambda tag: True))

    def _release(self, stream: int, build: _Build, exports: bool) -> None:
        with self._ending_on_trouble():
            build.use.result()
            with self.job.exporting(build.tags if exports and build.tags else ()):
                with self._sending:
                    self.engine.sendall(b"".join(self._held_back.pop(stream)))
                if exports:
                    build.ended.wait()

    def _finish(self, stream: int, result: Fields) -> None:
        build, said = self._builds.pop(stream), _as_map(result.get(1))
        with build.held:
            use = build.use.result()
            # The first is the id in containerd's image store, and the second in the others.
            ids = [said[key] for key in ("containerimage.digest", "containerimage.config.digest") if key in said]
            if build.tags is not None and ids:
                image_id = next(filter(self.job.store.inspect, ids), ids[0])
                use.built(image_id, build.tags, beside=self._tags - set(build.tags))

    @contextlib.contextmanager
    def _ending_on_trouble(self) -> Iterator[None]:
        """Fail the build by hanging up, since the gate cannot speak within the client's call."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError):
                trace.failure(error)
                messages.error(describe(error))
            self._hang_up()

    def _hang_up(self) -> None:
        for link in (self.client, self.engine):
            with trace.ignoring(OSError):  # That side has hung up already.
                link.shutdown(socket.SHUT_RDWR)
