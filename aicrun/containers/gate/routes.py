"""Which requests the gate looks at. All others pass untouched."""

import re
from http import HTTPStatus

from aicrun import trace
from aicrun.containers import labels, unfenced
from aicrun.containers.api import Answer, Denied
from aicrun.containers.engine import Container
from aicrun.containers.gate import containers, images, lists, networks, volumes
from aicrun.containers.gate.view import Hidden, JobView
from aicrun.containers.gate.wire import Call
from aicrun.containers.images import pins
from aicrun.containers.images.job_images import JobImages, NoSuchImage
from aicrun.errors import Clash, Refusal, UsageError, describe

_FIXED = {
    ("GET", "/containers/json"): lists.containers,
    ("POST", "/containers/prune"): lists.prune,
    ("POST", "/networks/create"): networks.create,
    ("GET", "/networks"): lists.networks,
    ("GET", "/networks/json"): lists.networks,
    ("POST", "/networks/prune"): lists.prune,
    ("POST", "/volumes/create"): volumes.create,
    ("GET", "/volumes"): volumes.listing,
    ("POST", "/volumes/prune"): volumes.prune,
}
_CONTAINER = re.compile(r"/containers/+(.+?)/(attach/ws|\w+)", re.DOTALL)
_NETWORK = re.compile(r"/networks/([^/]+)/?(\w*)")
_BEYOND_THE_FENCE = re.compile(r"/(services/create|pods/(create|.*/start)|play/kube|kube/play|.*/(clone|restore))")
_STATUSES: dict[type, HTTPStatus] = {
    Hidden: HTTPStatus.NOT_FOUND,
    NoSuchImage: HTTPStatus.NOT_FOUND,
    Clash: HTTPStatus.CONFLICT,
    Refusal: HTTPStatus.FORBIDDEN,
    Denied: HTTPStatus.FORBIDDEN,
    UsageError: HTTPStatus.BAD_REQUEST,
}


def serve(call: Call, view: JobView, job: JobImages) -> None:
    try:
        answer = _answer(call, view, job)
        if answer is None:
            if not call.is_answered:
                call.pass_on()
            return
    except Exception as error:
        if call.is_answered:
            raise
        answer = _refusal(error)
    call.answer(answer._replace(body=pins.unpinned(answer.body)))


def _answer(call: Call, view: JobView, job: JobImages) -> Answer | None:
    if (call.method, call.path) == ("POST", "/containers/create"):
        return images.create_container(call, view, job)
    if call.path == "/containers/json":
        images.resolve_filters(call, job, "ancestor")
    if handler := _FIXED.get((call.method, call.path)):
        return handler(call, view)
    if call.method == "POST" and _BEYOND_THE_FENCE.fullmatch(call.path):
        unfenced.check_call(f"POST {call.path}", view.owner)
    if call.method == "DELETE" and call.path.startswith("/containers/"):
        return containers.serve(call, view, call.path.removeprefix("/containers/"), "")
    if call.method == "DELETE" and call.path.startswith("/volumes/"):
        return volumes.remove(call, view)
    if about := _CONTAINER.fullmatch(call.path):
        return containers.serve(call, view, about[1], about[2])
    if about := _NETWORK.fullmatch(call.path):
        return networks.serve(call, view, about[1], about[2])
    _use_engines_names(call, view)
    return images.serve(call, job)


def _use_engines_names(call: Call, view: JobView) -> None:
    if call.path == "/commit" and (name := call.parameter("container")):
        _replace(call, "container", view.container_name(name))
        _blank_labels(call, view.container(name))
    elif call.path == "/events":
        lists.in_engines_names(call, view)
    elif call.path == "/build" and (name := call.parameter("networkmode")):
        _replace(call, "networkmode", view.network_name(name))


def _blank_labels(call: Call, container: Container | None) -> None:
    """An image keeps its container's labels, and whoever ran it would seem to run one of ours. None can be removed."""
    ours = filter(labels.is_reserved, container.labels if container else ())
    call.query += [("changes", f'LABEL {name}=""') for name in ours]


def _replace(call: Call, name: str, value: str) -> None:
    if value != call.parameter(name):
        call.set_parameter(name, value)


def _refusal(error: Exception) -> Answer:
    """As an error of the API, which every client shows."""
    trace.failure(error)
    status = _STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    said = " ".join(describe(error).splitlines())
    said = said if isinstance(error, Hidden | NoSuchImage) else f"aicrun: {said}"
    return Answer.of(status, {"message": said, "cause": said, "response": status})  # the last two are podman's
