"""Requests about a container that exists."""

from http import HTTPStatus

from aicrun import text
from aicrun.containers import labels, neighbours, resources
from aicrun.containers.api import Answer
from aicrun.containers.engine import Container
from aicrun.containers.gate import claims, creation, docker_spec, documents, names, notices, sysfs
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from aicrun.errors import AicrunError, Refusal

_ACTIONS = {  # as refusals name them
    **{verb: verb for verb in ("start", "restart", "stop", "kill", "pause", "unpause", "rename", "update")},
    "exec": "enter",
    "init": "start",
    "": "rm",
    "archive": "write to",
}


def serve(call: Call, view: JobView, word: str, verb: str) -> Answer | None:
    """None if the request is to be passed on."""
    action = _ACTIONS.get(verb) if call.method in ("POST", "PUT", "DELETE") else None
    word, _, link = word.lstrip("/").partition("/")  # a link is named after the container that has it
    container = view.container(word) if action or verb == "wait" or not names.is_id(word) else None
    if container and (action or not container.is_meant_by(word)):
        # By id where possible, so that the name cannot change hands meanwhile.
        target = f"{container.name}/{link}" if link else container.id
        call.path = f"/containers/{target}/{verb}".rstrip("/")
    if verb == "json":
        return view.unmapped(call.send())
    if container and labels.GUARD in container.labels and not view.owner.is_foreign(container.labels):
        return _spare_guard(action or verb)
    if container and verb == "wait" and neighbours.is_thought_gone(container, view.owner):
        return Answer.of(HTTPStatus.OK, {"StatusCode": 0})
    if container is None or action is None:
        return None
    if action in neighbours.STARTING:
        return _start(call, view, container, action)
    if action in neighbours.ENDING:
        return _end(call, view, container, action)
    neighbours.judge(view.gate.engine, container, action, view.owner)
    change = {"enter": _enter, "update": _update, "rename": _rename}.get(action)
    return change(call, view, container) if change else None


def _spare_guard(action: str) -> Answer | None:
    """`docker rm -f $(docker ps -aq)` means the user's containers, and so does `docker wait`."""
    if action == "wait":
        return Answer.of(HTTPStatus.OK, {"StatusCode": 0})
    return Answer(HTTPStatus.NO_CONTENT) if action in ("stop", "kill", "rm", "pause", "restart") else None


def _end(call: Call, view: JobView, container: Container, action: str) -> Answer | None:
    if action == "rm" and not _is_set(call, "v"):
        resources.remember_anonymous([container], view.owner)
    if not neighbours.passes_over(view.gate.engine, container, action, view.owner, force=_is_set(call, "force")):
        return None
    return Answer.of(HTTPStatus.OK, []) if call.is_libpod and action == "rm" else Answer(HTTPStatus.NO_CONTENT)


def _is_set(call: Call, parameter: str) -> bool:
    return call.parameter(parameter).lower() not in ("", "0", "no", "false", "none")


def _start(call: Call, view: JobView, container: Container, action: str) -> Answer:
    if len(call.body().strip()) > len("null"):
        raise Refusal("a start request may not carry settings. Give them when the container is created.")
    try:
        neighbours.judge(view.gate.engine, container, action, view.owner)
        _must_not_clash(view, container)
    except AicrunError:
        is_ours = container.labels.get(labels.SCOPE) in view.scopes
        if is_ours and container.state == "created" and container.host_config.get("AutoRemove"):
            view.remove(container)  # as the engine does after a failed start. Its client waits for that
        raise
    with sysfs.starting(container, view):
        answer = call.send()
    if answer.status == HTTPStatus.INTERNAL_SERVER_ERROR:
        _must_not_clash(view, container)  # Another job may have taken its port just now.
    return view.unmapped(answer)


def _must_not_clash(view: JobView, container: Container) -> None:
    if wanted := claims.of(container, has_own_ports=view.owner.context.has_ports):
        name = "" if container.id in view.unnamed else container.name
        what = text.digest(repr((name, container.config.get("Image"), container.config.get("Cmd"))))
        if clash := claims.clash(container, wanted, view.rivals()):
            notices.send(notices.CLASH, str(clash), what)
            raise clash
        if claims.published(container):  # the script may have fallen back on another port
            notices.send(notices.NO_CLASH, about=what)


def _enter(call: Call, view: JobView, container: Container) -> Answer:
    document = documents.parse(call.body())
    docker_spec.set_variables(document, view.owner.masks_within(container, docker_spec.variables_of(document)))
    return call.send(document)


def _update(call: Call, view: JobView, container: Container) -> Answer | None:
    """What it does not name stays as it is."""
    ours = view.owner.share_on(view.gate.engine)
    if ours is None or call.is_libpod:
        return None
    document = documents.parse(call.body())
    granted = docker_spec.limits_within(ours, document)
    return call.send(document | {key: value for key, value in granted.items() if document.get(key)})


def _rename(call: Call, view: JobView, container: Container) -> Answer:
    def send_as(name: str) -> Answer:
        call.set_parameter("name", name)
        return call.send()

    scope = container.labels.get(labels.SCOPE, view.scopes[0])
    return view.unmapped(creation.named(call.parameter("name"), container.labels, scope, send_as, view))
