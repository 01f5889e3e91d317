"""Serving the gate's clients. The watchdog imports this for the first of them."""

import functools
import resource
import socket

import h11

from aicrun import trace
from aicrun.containers.context import Context, Gate
from aicrun.containers.gate import routes
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from aicrun.containers.images.job_images import JobImages
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Owner
from aicrun.gpus.inventory import inventory
from aicrun.probe import Probe
from aicrun.records.record import Record


class Server:
    """Serves the gates of one exec. It holds nothing that must last, so a new watchdog simply makes another."""

    def __init__(self, record: Record, context: Context) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        machine = inventory(Probe(), context.settings.vendor)
        self._views: dict[str, JobView] = {}
        for gate in context.gates:
            owner = Owner(context, machine, record, direct=False)
            owner.gate = gate
            self._views[gate.path] = JobView(gate, owner)

    def serve(self, client: socket.socket, gate: Gate) -> None:
        """Answer the one request of a connection."""
        view = self._views[gate.path]
        with trace.ignoring(OSError, ValueError, h11.ProtocolError):  # the client has left, or speaks no HTTP
            call = Call(client, gate.upstream)
            trace.event("serving", call.method, call.path)
            routes.serve(call, view, _images_of(view))


@functools.cache
def _images_of(view: JobView) -> JobImages:
    return JobImages(Store(view.gate.engine, view.api), view.owner)
