"""A node's answers to the questions that GPU resolution asks, saved so that it can be run again elsewhere."""

import re
from typing import Any, NamedTuple

from aicrun import __version__, trace
from aicrun.errors import AicrunError, UsageError
from aicrun.gpus.model import Machine
from aicrun.probe import Recorder, Replay
from aicrun.schedulers import detect
from aicrun.schedulers.base import Allocation
from aicrun.settings import Settings

_RELEVANT = ("scheduler", "vendor", "controller", "podinfo_dir")
# Free text, where a token or password could be. Resolution reads none of it.
_FREE_TEXT = re.compile(
    r"(?m)^ +(?:Command|Comment|AdminComment|WorkDir|Std\w+|SubmitLine|Extra|MailUser)=.*(?:\n(?!   |JobId=).*)*"
    r"|(?<= JobName=).*(?:\n(?!   ).*)*"
)
_POD_FACTS = re.compile(
    r"""(?m)#.*|:?/dev/(?:dri/renderD|nvidia)[0-9]+|\w+_VISIBLE_DEVICES[\w=:,'" -]*?(?= -|[^\w=:,'" -]|$)"""
)


class Snapshot(NamedTuple):
    """The content of the file that `doctor --snapshot` writes."""

    version: str
    settings: dict[str, str]
    answers: dict[str, dict[str, Any]]


def take(settings: Settings) -> Snapshot:
    """Resolve this host's GPUs, and return the answers that this took, without secrets."""
    recorder = Recorder()
    with trace.ignoring(AicrunError):  # a refusal is what people report
        detect.allocation_of(*detect.survey(settings, recorder))
    for question, saved in recorder.answers.items():
        if "value" in saved:
            saved["value"] = _without_secrets(question, saved["value"])
    return Snapshot(__version__, {name: getattr(settings, name) for name in _RELEVANT}, recorder.answers)


def replay(snapshot: Snapshot) -> tuple[Machine, Allocation]:
    """Resolve the GPUs again, from a snapshot's answers alone."""
    chosen: dict[str, Any] = {name: snapshot.settings[name] for name in _RELEVANT if name in snapshot.settings}
    try:
        scheduler, machine = detect.survey(Settings(**chosen), Replay(snapshot.answers))
        return machine, detect.allocation_of(scheduler, machine)
    except (TypeError, LookupError, AttributeError) as error:
        raise UsageError(f"the snapshot is damaged: {error!r}") from None


def _without_secrets(question: str, value: Any) -> Any:
    """Return an answer without the parts that could hold a secret, and that resolution does not read."""
    if question.startswith("call ") and "show config" in question:
        return [value[0], "".join(re.findall(r"(?m)^ClusterName.*\n", value[1])), ""]
    if question.startswith("call "):
        return [value[0], _FREE_TEXT.sub("", value[1]), value[2]]
    if question.startswith("pyslurm "):
        return [value[0], re.sub(r'"(name|comment)": "(?:[^"\\]|\\.)*"', r'"\1": ""', value[1]), value[2]]
    if question.endswith("/slurm.conf") and question.startswith("read "):
        return "".join(re.findall(r"(?im)^\s*ClusterName.*\n", value + "\n"))
    if question.startswith("read ") and "/gha-" in question:
        kept = _POD_FACTS.findall(value)
        return "\n".join(line for line in kept if line[0] not in "#:")
    return value
