"""Requests about many containers, networks or volumes at once: listing and pruning."""

import json
from collections.abc import Callable, Iterable

from aicrun import text
from aicrun.containers import labels, resources
from aicrun.containers.api import Answer
from aicrun.containers.gate import documents, names
from aicrun.containers.gate.documents import Document
from aicrun.containers.gate.view import Hidden, JobView, as_listed, labels_of
from aicrun.containers.gate.wire import Call

Filters = dict[str, list[str]]


def containers(call: Call, view: JobView) -> Answer:
    """Whoever asks by name means their own. Other lists lack only what is hidden from the job."""
    filters = in_engines_names(call, view)
    limit = call.parameter("limit")
    latest = int(limit) if text.is_number(limit) and int(limit) else None
    if latest:  # `docker ps -l`, where the latest may be one that is left out
        call.set_parameter("limit", None)
        call.set_parameter("all", "1")
    only_own = "name" in filters or latest

    def is_hidden(entry: Document) -> bool:
        return bool(only_own and view.owner.is_foreign(labels_of(entry))) or view.hides(as_listed(entry))

    return _without(call.send(), is_hidden, view, latest)


def networks(call: Call, view: JobView) -> Answer:
    in_engines_names(call, view)
    return _without(call.send(), view.hides_network, view)


def prune(call: Call, view: JobView) -> Answer:
    """Prune containers, networks or volumes, as far as they are the job's."""
    filters, reports, kind = filters_of(call), [], call.path.split("/")[1].removesuffix("s")
    if kind == "container":
        ours = (c for scope in view.scopes for c in view.listed(label=[f"{labels.SCOPE}={scope}"]))
        resources.remember_anonymous(view.inspected(ours), view.owner)
    for key, value in resources.prune_filters(view.gate.engine, kind, filters, view.owner):
        call.set_parameter("filters", json.dumps(filters | {key: [*filters.get(key, ()), value]}))
        if not (answer := call.send()).is_ok:
            return answer
        reports.append(answer.json())
    return view.unmapped(Answer.of(answer.status, summed(reports)))


def _without(answer: Answer, is_hidden: Callable[[Document], bool], view: JobView, most: int | None = None) -> Answer:
    if answer.is_ok:
        shown = [entry for entry in answer.json() or () if not is_hidden(entry)]
        answer = answer._replace(body=json.dumps(shown[:most]).encode())
    return view.unmapped(answer)


def in_engines_names(call: Call, view: JobView) -> Filters:
    filters = filters_of(call)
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


def filters_of(call: Call) -> Filters:
    """Each has a list of values, or an object with those as its keys."""
    written = documents.parse(call.parameter("filters").encode() or b"{}")
    return {key: [str(value) for value in values or ()] for key, values in written.items()}


def summed(reports: Iterable[object]) -> object:
    """Docker's are lists and a size under their keys, and podman's are plain lists."""
    total: Document = {}
    for report in reports:
        for key, value in (report if isinstance(report, dict) else {"": report}).items():
            total[key] = total[key] + value if total.get(key) and value else total.get(key) or value
    return (total[""] or []) if "" in total else total
