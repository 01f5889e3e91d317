"""Short-lived containers: they run a program with rights that the user lacks, or ask what the site allows."""

from collections.abc import Mapping, Sequence

from aicrun import programs
from aicrun.containers import daemon, labels
from aicrun.containers.engine import Engine
from aicrun.containers.guards import image
from aicrun.containers.request import Request
from aicrun.errors import Refusal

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


def must_be_allowed(engine: Engine, request: Request) -> None:
    """Refuse a request for GPUs that the site's plugin denies as it was written. The fence would hide it from there."""
    if not (request.asked and engine.api and daemon.authorization_plugins(engine)):
        return
    gpus = {"Count": request.count or -1, "Capabilities": [["gpu"]]}
    as_written = {
        "Binds": [f"{path}:{path}" for path in set(request.binds) if path.startswith("/dev/")],
        "Devices": [{"PathOnHost": path, "PathInContainer": path} for path in request.devices],
        "DeviceCgroupRules": request.rules,
        "DeviceRequests": [gpus] if request.asked.startswith("--gpus") else [],
    }
    if words := denial(engine, as_written):
        raise Refusal(words)


def denial(engine: Engine, host_config: Mapping[str, object]) -> str:
    """Return the engine's words if the site's plugin denies such a container. It is never started.

    The plugin is asked before the image is looked up, so that need not exist. A site may deny making it.
    """
    if not (api := engine.api):
        return ""
    request = {"Image": image.NAME, "Cmd": ["/bin/true"], "Labels": labels.of_errand(), "HostConfig": host_config}
    answer = api.ask("POST", "/containers/create", request)
    if answer.is_ok:
        engine.remove([answer.json()["Id"]])
    return (answer.message or "the engine denies this container.") if answer.status == 403 else ""


def binding(source: str) -> dict[str, object]:
    """Return the HostConfig of a container that binds this path."""
    return {"Mounts": [{"Type": "bind", "Source": source, "Target": TREE}]}
