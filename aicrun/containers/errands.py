"""Having the engine run a program on a folder, with rights that the user lacks."""

from collections.abc import Mapping, Sequence

from aicrun import programs
from aicrun.containers import labels
from aicrun.containers.engine import Engine
from aicrun.containers.guards import image

TREE = "/tree"


def run(
    engine: Engine, folder: str, command: Sequence[str], *options: str, capabilities: Sequence[str] = ()
) -> programs.Reply:
    """Run one of the programs of aicrun's image, in a container that has the folder as TREE."""
    image.make(engine)
    program, *arguments = command
    container = [*options, image.bind(folder, TREE), *image.options(engine, capabilities=capabilities)]
    marks = labels.as_options(labels.of_errand())
    return engine.call("run", *marks, *container, f"/bin/{program}", *arguments, timeout=600, lengthy=True)


def is_denied(engine: Engine, host_config: Mapping[str, object]) -> bool:
    """Return whether the site's authorization plugin denies such a container. It is created, and never started."""
    if not (api := engine.api):
        return False
    image.make(engine)
    request = {"Image": image.NAME, "Cmd": ["/bin/true"], "Labels": labels.of_errand(), "HostConfig": host_config}
    answer = api.ask("POST", "/containers/create", request)
    if answer.is_ok:
        engine.remove([answer.json()["Id"]])
    return answer.status == 403


def binding(source: str) -> dict[str, object]:
    """Return the HostConfig of a container that binds this path."""
    return {"Mounts": [{"Type": "bind", "Source": source, "Target": TREE}]}
