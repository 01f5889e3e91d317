"""The gate's process. The watchdog starts it for the first client, and it ends when exec and the watchdog have."""

import functools
import json
import os
import resource
import select
import signal
import socket
import threading
from pathlib import Path
from typing import NoReturn

import h11

from aicrun import limits, messages, trace, waiting
from aicrun.containers.context import Context
from aicrun.containers.gate import notices, routes
from aicrun.containers.gate.image_store import ApiStore
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from aicrun.containers.images.job_images import JobImages
from aicrun.containers.owner import Owner
from aicrun.gpus.inventory import inventory
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.record import Record


def serve(record_path: str, *descriptors: str) -> NoReturn:
    briefing, to_exec, lifeline, to_lobby, *listening = map(int, descriptors)
    _shrug_off_signals()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    notices.open_to(to_exec)
    messages.redirect(notices.send)
    context = files.decode(Context, json.loads(limits.read(f"/proc/self/fd/{briefing}")))
    context = context._replace(lifeline=f"/proc/self/fd/{lifeline}")  # exec may be gone, and its watchdog hold on
    machine, record = inventory(Probe(), context.settings.vendor), Record(Path(record_path))
    views = []
    for gate in context.gates:
        owner = Owner(context, machine, record, direct=False)
        owner.gate = gate
        views.append(JobView(gate, owner))
    _take_over(socket.socket(fileno=to_lobby), views)
    for view, descriptor in zip(views, listening, strict=True):
        threading.Thread(target=_accept, args=(socket.socket(fileno=descriptor), view), daemon=True).start()
    end = select.poll()
    end.register(lifeline, select.POLLHUP)  # what is written there is for the guard
    end.poll()
    os._exit(0)


def _shrug_off_signals() -> None:
    """A scheduler signals every process of a job, and the script's handler may then stop its containers."""
    untouched = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL}
    for number in signal.valid_signals() - untouched:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, this is not inherited
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _take_over(lobby: socket.socket, views: list[JobView]) -> None:
    """The clients that have come during our start. Each is sent with the number of its gate."""
    with lobby, trace.ignoring(OSError):
        lobby.send(b"ready")
        while True:
            number, descriptors, _, _ = socket.recv_fds(lobby, 1, 1)
            if not descriptors:
                return
            _welcome(socket.socket(fileno=descriptors[0]), views[number[0]])


def _accept(listener: socket.socket, view: JobView) -> None:
    while True:
        with trace.ignoring(OSError):
            waiting.ready(listener.fileno(), None)
            _welcome(listener.accept()[0], view)


def _welcome(client: socket.socket, view: JobView) -> None:
    with trace.ignoring(RuntimeError):  # no more threads can be had
        threading.Thread(target=_converse, args=(client, view), daemon=True).start()


def _converse(client: socket.socket, view: JobView) -> None:
    with client, trace.ignoring(OSError, ValueError, h11.ProtocolError):
        call = Call(client, view.gate.upstream)
        trace.event("serving", call.method, call.path)
        routes.serve(call, view, _images_of(view))


@functools.cache
def _images_of(view: JobView) -> JobImages:
    return JobImages(ApiStore(view), view.owner)
