"""Showing a run: its log on stdout, byte for byte, and aicrun's own words on stderr."""

import contextlib
import functools
import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from aicrun import messages, text, trace, waiting
from aicrun.ci import github
from aicrun.errors import AicrunError, describe
from aicrun.head.attachments.frames import Frame, Subscription
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.backstop import Backstop
from aicrun.settings import Settings


class Attached(Protocol):
    """A hold on a run, here or over SSH."""

    def frames(self) -> Iterator[Frame]: ...
    def cancel(self, verdict: Verdict) -> None: ...
    def renew(self) -> None: ...
    def feed(self, kind: str, data: bytes) -> bool: ...


def attach(request: Subscription, chosen: dict[str, Any], backstop: Backstop | None = None) -> Attached:
    if chosen.get("host"):
        from aicrun.remote.client import RemoteAttachment

        return RemoteAttachment(request, chosen)
    from aicrun.head.attachments import choice
    from aicrun.runs.world import World

    return choice.attach(request, World(Settings(**chosen)), local=True, backstop=backstop)


class Viewer:
    """Turns frames into output, messages and collected files. `starts` is for the client that has started the run."""

    def __init__(self, results: Path, *, starts: bool = False, log_to: int = 1) -> None:
        self.results, self.starts, self.log_to = results, starts, log_to
        self.key, self.is_kept = "", False
        self.handlers: dict[str, Callable[[bytes], object]] = {}  # for further kinds of frame
        self.feed: Callable[[str, bytes], bool] = lambda kind, data: False  # the way back
        self._unfinished_event = b""
        self._waiting = _Waiting()
        self._file: BinaryIO | None = None
        self._name = ""
        self._collected: set[str] = set()

    def show(self, attachment: Attached, on_closed: Callable[[], None]) -> Verdict | None:
        """Returns the verdict, if the run has one yet."""
        self.feed = attachment.feed
        try:
            for kind, data in attachment.frames():
                if kind == "end":
                    verdict, self.is_kept = (json.loads(data).get(name) for name in ("verdict", "kept"))
                    return files.decode(Verdict, verdict) if verdict else None
                with _writing():
                    self._take(kind, data, on_closed)
                    self._waiting.refresh()
            return None
        finally:
            with _writing():
                self._waiting.end()
                self._close_file()
                if self._collected:
                    messages.note(f"collected {text.count(len(self._collected), 'file')} in {self.results}")

    def _take(self, kind: str, data: bytes, on_closed: Callable[[], None]) -> None:
        if kind in ("log", "err"):
            self._waiting.end()
            try:
                _write(self.log_to if kind == "log" else 2, data)
            except OSError:
                on_closed()
        elif kind == "events":
            *lines, self._unfinished_event = (self._unfinished_event + data).split(b"\n")
            for line in lines:
                self._event(line)
        elif kind == "run":
            self._begin(json.loads(data)["key"])
        elif kind in ("file", "data"):
            self._save(kind, data)
        elif kind in self.handlers:
            self.handlers[kind](data)

    def _begin(self, key: str) -> None:
        if self.starts and not self.key:
            messages.note(f"run {key}")
            github.set_outputs(run=key)
        self.key = key

    def _event(self, line: bytes) -> None:
        with trace.ignoring(ValueError, TypeError, AttributeError):  # a torn line must not cost the log
            event = json.loads(line)
            if "pending" in event:
                self._waiting.set(event["pending"], event["waited"])
            if "text" in event:
                self._waiting.end()
                messages.say(event["level"], event["text"])
            if self.starts and event.get("facts"):
                github.set_outputs(**event["facts"])

    def _save(self, kind: str, data: bytes) -> None:
        from aicrun.head import collect

        try:
            if kind == "file":
                self._close_file()
                header = json.loads(data)
                self._file = collect.create(self.results, header["name"], executable=header["executable"])
                self._name = header["name"]
                self._collected.add(self._name)
            elif self._file:
                self._file.write(data)
                self._file.flush()
        except (AicrunError, OSError) as error:
            if self._file:  # half of it would pass for the whole
                self._collected.discard(self._name)
                with trace.ignoring(OSError):
                    (self.results / self._name).unlink()
            self._close_file()
            messages.warn(f"not collected: {describe(error)}")

    def _close_file(self) -> None:
        if self._file:
            with trace.ignoring(OSError):
                self._file.close()
        self._file = None


class _Waiting:
    """A live status line on a terminal; in a log, a line whenever the session has news."""

    def __init__(self) -> None:
        self._status: Any = None
        self._what, self._since = "", 0.0

    def set(self, what: str | None, waited: float) -> None:
        if what is None:
            self.end()
        elif not os.isatty(2):
            messages.note(f"{what} ({text.duration(waited)} so far)")
        else:
            self._what, self._since = messages.printable(what), time.monotonic() - waited
            if self._status is None:
                with trace.ignoring(ImportError):  # the installation may have gone meanwhile
                    from rich.console import Console

                    self._status = Console(stderr=True).status("")
                    self._status.start()

    def refresh(self) -> None:
        if self._status:
            from rich.text import Text

            self._status.update(Text(f"{self._what} ({text.duration(round(time.monotonic() - self._since))})"))

    def end(self) -> None:
        if self._status:
            self._status.stop()
        self._status = None


def _writing() -> contextlib.AbstractContextManager[None]:
    """A pager or a paused terminal may keep us waiting for any time. Only a file that does so hangs."""
    return contextlib.nullcontext() if _writes_only_to_files() else waiting.idle()


@functools.cache
def _writes_only_to_files() -> bool:
    return all(stat.S_ISREG(os.fstat(descriptor).st_mode) for descriptor in (1, 2))


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # some CI runners hand out non-blocking pipes
            waiting.ready(descriptor, None, writing=True)
