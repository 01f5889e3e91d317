"""The commonest calls of `exec` and `step`, which start sooner without click.

Each command loads only its own code, so most imports are within the functions.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aicrun import messages, text
from aicrun.ci import runner as ci
from aicrun.errors import UsageError
from aicrun.settings import CHOICES, Settings

if TYPE_CHECKING:
    from aicrun.node.exec import Execution

_SWITCHES = {"--keep-job": "keep_job", "--keep-containers": "keeps"}
_DURATIONS = ("--grace", "--timeout", "--stall-timeout", "--queue-timeout", "--gpu-wait")


class PlainCall(NamedTuple):
    """A call of `exec`, split into its command, its settings, and the fields of its `Work`."""

    command: tuple[str, ...]
    settings: dict[str, Any]
    work: dict[str, Any]


def plain_call(arguments: Sequence[str]) -> PlainCall | None:
    """Parse the arguments of `exec`. Return None for a rarer flag or a mistake: click reads and explains those."""
    at = arguments.index("--")
    call, words = PlainCall(tuple(arguments[at + 1 :]), {}, {}), iter(arguments[:at])
    for word in words:
        if word in _SWITCHES:
            call.work[_SWITCHES[word]] = True
            continue
        flag, equals, value = word.partition("=")
        name, value = flag.removeprefix("--").replace("-", "_"), value if equals else next(words, "")
        if flag == "--gpus" and text.is_number(value):
            call.work[name] = int(value)
        elif flag == "--stage" and value:
            call.work[name] = value
        elif flag == "--ports" and text.is_number(value):
            call.settings[name] = int(value)
        elif (flag in _DURATIONS and value) or (flag in ("--check", "--scheduler") and value in CHOICES[name]):
            call.settings[name] = value
        else:
            return None
    return call if call.command else None


def execute(command: tuple[str, ...], flags: Mapping[str, Any], **work: Any) -> int:
    """Run a command under exec, and return the status to exit with."""
    from aicrun.containers.context import settings_here
    from aicrun.node.exec import Execution
    from aicrun.node.roles import Work

    return conclude(Execution(Work(command, **work), settings_here(flags)))


def conclude(execution: "Execution") -> int:
    """Run the execution, tell the user and the CI system its verdict, and return the status to exit with."""
    verdict = execution.run()
    has_spoken = verdict.source == "command" or execution.died_of_passed_signal
    if verdict.source == "aicrun":
        messages.error(verdict.reason)
    elif verdict.code and (verdict.findings or not has_spoken):
        messages.error(*verdict.explain())
    if ci.on_runner():
        from aicrun.ci import github

        github.set_outputs(run=execution.record.key)
        github.conclude(execution.record.key, verdict)
    return execution.exit_status(verdict)


def step(key: str | None, cmd: tuple[str, ...] = (), file: str = "", **flags: Any) -> int:
    """Run a step, and return its exit code. It begins to connect before it loads the rest, since both take time."""
    from aicrun.client import addresses

    if not (key := key or os.environ.get(addresses.KEY_VARIABLE)):
        raise UsageError(f"which allocation? Give --in KEY, or export {addresses.KEY_VARIABLE}=$(aicrun alloc ...).")
    extras = {name: flags.pop(name) for name in ("env", "collect", "collect_to", "sync_limit") if name in flags}
    chosen = addresses.chosen_for(key, flags)
    if chosen.get("host"):
        from aicrun.remote import connecting

        connecting.connect_ahead(Settings(**chosen))
    from aicrun.client import steps

    return steps.step(key, chosen, cmd, file, **extras)
