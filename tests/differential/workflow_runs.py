"""Running a workflow with and without aicrun, and taking down all that can be seen of it afterwards."""

import collections
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.rig import topologies
from tests.rig.cluster import ROOT

EXAMPLE = (ROOT / "docs/examples/steps.yml").read_text()
ALLOC_NAME = "Get GPUs"
[ALLOC] = re.findall(rf"      - name: {ALLOC_NAME}\n(?:        .*\n)+", EXAMPLE)
DEFAULTS = '    defaults: {run: {shell: "aicrun step {0}"}}\n'
_MARKER = "      # alloc\n"


class Workflow(NamedTuple):
    """A plain workflow. Leading comments such as `# branch: internal` tell how to run it.

    A job that needs GPUs has the comment `# alloc` among its steps.
    """

    name: str
    text: str
    branch: str = "feature"
    ways: str = "alone first"
    also: str = ""  # further set-ups to run it in, of nfs, paramiko and spur
    fails: str = ""  # the names of the steps that fail on a plain runner, separated by commas

    def edited(self, way):
        """`alone` puts the alloc step at the comment. `first` puts it before all others, and adds `defaults`."""
        if way == "plain":  # its legs would each have a machine
            return self.text.replace("    strategy:\n", "    strategy:\n      max-parallel: 1\n")
        if way == "alone":
            return self.text.replace(_MARKER, ALLOC)
        steps = rf"(?m)^    steps:\n(?=(?:      .*\n|\n)*{_MARKER})"
        return re.sub(steps, lambda found: DEFAULTS + found[0] + ALLOC, self.text)


def load(path):
    text = path.read_text()
    return Workflow(path.stem, text, **dict(re.findall(rf"(?m)^# ({'|'.join(Workflow._fields[2:])}): (.*)", text)))


WORKFLOWS = [load(path) for path in sorted(Path(__file__).with_name("workflows").glob("*.yml"))]
_in_the_rig = EXAMPLE.replace("rocm/pytorch", "rig/rocm").replace("rocminfo", "ci/gpus")
WORKFLOWS.append(Workflow("manual", _in_the_rig.replace(ALLOC, _MARKER), ways="alone"))


def facts_of(act):
    """Return what a finished run has done, by names such as "result of test/Build" and "file caches/KEY/a"."""
    facts = _steps(act)
    for folder in ("workspaces", "artifacts", "caches"):
        facts |= _files(act.home, folder)
    names = _local_names(act)
    pattern = "|".join(map(re.escape, names))
    return {name: re.sub(pattern, lambda found: names[found[0]], value) for name, value in facts.items()}


def _steps(act):
    facts = collections.defaultdict(str)
    for event in act.events:
        job = event.get("jobID", "") + "".join(f"{key}{value}" for key, value in (event.get("matrix") or {}).items())
        within = event.get("stepID", [])[1:]  # a composite action
        step = "/".join([job, event.get("step", ""), *within]) + " (post)" * (event.get("stage") == "Post")
        command = event.get("command")
        if "jobResult" in event:
            if not event.get("matrix"):  # act keeps one result for all legs
                facts[f"result of {job}"] = event["jobResult"]
        elif event.get("step") == ALLOC_NAME and command not in ("warning", "error"):
            continue
        elif "stepResult" in event:
            facts[f"result of {step}"] = event["stepResult"]
        elif command == "set-output":
            facts[f"output {event['name']} of {step}"] = event["arg"]
        elif command == "summary":
            facts[f"summary of {step}"] += event["content"]
        elif command == "add-matcher":
            facts[f"matchers of {step}"] += _matcher(act, job, event["arg"])
        elif event.get("raw_output"):
            facts[f"log of {step}"] += re.sub(r"^[0-9a-f]{64}$", "(an id)", event["msg"])
        elif command and "raw" in event:
            facts[f"commands of {step}"] += event["raw"]
    return dict(facts)


def _matcher(act, job, name):
    """Return the file that GitHub's runner would read. act only logs its name."""
    workspace, temp = act.folders[job]
    path = Path(workspace, name)
    for folder, copies in ((workspace, "workspaces"), (temp, "temps")):
        if path.is_relative_to(folder):
            return (act.home / copies / job / path.relative_to(folder)).read_text()
    return f"the runner has no {name}"


def _files(home, folder):
    facts = {}
    for path in sorted((home / folder).rglob("*")):
        name = path.relative_to(home)
        if path.is_symlink():
            facts[f"link {name}"] = os.readlink(path)
        else:
            facts[f"mode {name}"] = oct(path.stat().st_mode)
        if path.is_file() and not path.is_symlink():
            facts[f"file {name}"] = os.fsdecode(path.read_bytes())
    return facts


def _local_names(act):
    """Return general words for the runner's own folders, and for the list of all the GPUs that it may use."""
    names = {}
    for workspace, temp in act.folders.values():
        names |= {workspace: "$GITHUB_WORKSPACE", temp: "$RUNNER_TEMP"}
    names[str(Path(workspace).parents[2])] = "$HOME"
    gpus = topologies.render_nodes(act.cluster.topology)
    given = [event["arg"] for event in act.events if event.get("step") == ALLOC_NAME and event.get("name") == "gpus"]
    lists = [[gpu for gpu in gpus if gpu in job] for job in given] or [gpus]
    return names | {f"gpus=[{' '.join(listed)}]": "gpus=[its own]" for listed in lists}
