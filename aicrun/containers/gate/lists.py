"""Requests about many containers or networks at once: listing and pruning."""

import json
from collections.abc import Callable, Mapping

from aicrun import text
from aicrun.containers import labels, neighbours
from aicrun.containers.gate import documents, names
from aicrun.containers.gate.view import Hidden, JobView, labels_of
from aicrun.containers.gate.wire import Answer, Call

Filters = dict[str, list[str]]


def containers(call: Call, view: JobView) -> Answer:
    """Whoever asks by name means their own. In other lists only those of another copy of this job are missing."""
    filters = in_engines_names(call, view)
    limit = call.parameter("limit")
    latest = int(limit) if text.is_number(limit) and int(limit) else None
    if latest:  # `docker ps -l`, where the latest may be one that is left out
        call.set_parameter("limit", None)
        call.set_parameter("all", "1")
    is_hidden = view.owner.is_foreign if "name" in filters or latest else view.owner.is_twins
    return _without(call.send(), is_hidden, view, latest)


def networks(call: Call, view: JobView) -> Answer:
    in_engines_names(call, view)
    return _without(call.send(), view.owner.is_foreign, view)


def prune(call: Call, view: JobView) -> Answer:
    """The job's own, and then what has no labels."""
    filters = _filters_of(call)
    passes = [{"label": [*filters.get("label", ()), f"{labels.SCOPE}={scope}"]} for scope in view.scopes]
    if view.owner.context.settings.unlabelled != "refuse":
        passes.append(_for_unlabelled(filters, view))
    reports = []
    for added in passes:
        call.set_parameter("filters", json.dumps(filters | added))
        if not (answer := call.send()).is_ok:
            return answer
        reports.append(answer.json())
    return view.unmapped(Answer.of(answer.status, _summed(reports)))


def _for_unlabelled(filters: Filters, view: JobView) -> Filters:
    """Docker spares only what matches every `label!` filter, so ours would cancel one of the user's."""
    if "label!" not in filters:
        return {"label!": [labels.SCOPE]}
    for container in view.foreign_containers():
        if container.state != "running":
            neighbours.judge(view.gate.engine, container, "prune", view.owner)
    return {}


def _without(
    answer: Answer, is_hidden: Callable[[Mapping[str, str]], bool], view: JobView, most: int | None = None
) -> Answer:
    if answer.is_ok and (most or labels.SCOPE.encode() in answer.body):
        shown = [entry for entry in answer.json() if not is_hidden(labels_of(entry))]
        answer = answer._replace(body=json.dumps(shown[:most]).encode())
    return view.unmapped(answer)


def in_engines_names(call: Call, view: JobView) -> Filters:
    filters = _filters_of(call)
    suffixes = "|".join(map(names.suffix, view.scopes))
    changed: Filters = {}
    if any(pattern.endswith("$") for pattern in filters.get("name", ())):
        changed["name"] = [f"{name[:-1]}({suffixes})?$" if name.endswith("$") else name for name in filters["name"]]
    lookups = {"network": view.network_name, **dict.fromkeys(("container", "since", "before"), view.container_name)}
    for key in lookups.keys() & filters.keys():
        changed[key] = [_ours(name, lookups[key], view) for name in filters[key]]
    if filters | changed != filters:
        call.set_parameter("filters", json.dumps(filters | changed))
    return filters


def _ours(name: str, lookup: Callable[[str], str], view: JobView) -> str:
    """If another job has that name, the one that ours has or would get."""
    try:
        return lookup(name)
    except Hidden:
        return names.mapped(name, view.scopes)[0]


def _filters_of(call: Call) -> Filters:
    """Each has a list of values, or an object with those as its keys."""
    written = documents.parse(call.parameter("filters").encode() or b"{}")
    return {key: [str(value) for value in values or ()] for key, values in written.items()}


def _summed(reports: list[documents.Document | list[object] | None]) -> object:
    """Docker's are lists and a size under their keys, and podman's are plain lists."""
    summed: documents.Document = {}
    for report in reports:
        for key, value in (report if isinstance(report, dict) else {"": report}).items():
            summed[key] = summed[key] + value if summed.get(key) and value else summed.get(key) or value
    return (summed[""] or []) if "" in summed else summed
