"""An engine's images through its API, which costs no process for each question."""

from aicrun.containers.gate.view import JobView
from aicrun.containers.images.store import Store


def ApiStore(view: JobView) -> Store:
    return Store(view.gate.engine, view.api)
