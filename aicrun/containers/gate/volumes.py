"""Requests about volumes. Their names are not mapped, since volumes are how jobs share data."""

import json
from http import HTTPStatus

from aicrun.containers import labels, resources
from aicrun.containers.api import Answer
from aicrun.containers.gate import documents, lists
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from aicrun.containers.resources import Resource


def create(call: Call, view: JobView) -> Answer:
    document = documents.parse(call.body())
    documents.section(document, "Labels").update(labels.kept(view.owner.context.labels))
    return call.send(document)


def listing(call: Call, view: JobView) -> Answer:
    """Leave out the volumes by which jobs hold the names of compose projects."""
    answer = call.send()
    if not answer.is_ok or labels.STACK.encode() not in answer.body:
        return answer
    document = answer.json()
    document["Volumes"] = [entry for entry in document["Volumes"] if labels.STACK not in (entry["Labels"] or ())]
    return answer._replace(body=json.dumps(document).encode())


def remove(call: Call, view: JobView) -> Answer | None:
    """Return None if the request is to be passed on."""
    said = view.get(call.path)
    is_spared = said and resources.passes_over(view.gate.engine, Resource.inspected("volume", said), view.owner)
    return Answer(HTTPStatus.NO_CONTENT) if is_spared else None


def prune(call: Call, view: JobView) -> Answer:
    given = lists.filters_of(call)
    if not (answer := lists.prune(call, view)).is_ok:
        return answer
    names = resources.prune_unlabelled_volumes(view.gate.engine, given, view.owner)
    report = [{"Id": name} for name in names] if call.is_libpod else {"VolumesDeleted": names}
    return Answer.of(answer.status, lists.summed([answer.json(), report]))
