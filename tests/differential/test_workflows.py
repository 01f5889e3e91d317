"""A workflow that works on a plain runner does the same on a runner that has nothing but SSH, once it has an alloc step."""

import difflib
import os

import pytest

from tests.differential.intended import IN_WORKFLOWS
from tests.differential.workflow_runs import WORKFLOWS, facts_of
from tests.rig.act import Act, needs_act, start_github
from tests.variants import thorough

QUICK = {"manual-alone", "shells-alone", "version-first"}
SPUR = os.environ.get("AICRUN_TEST_SPUR")


def cases(workflow):
    """Each way in the usual set-up, and the first way in the others that the workflow names."""
    ways = workflow.ways.split()
    for way, setup in [*((way, "") for way in ways), *((ways[0], setup) for setup in workflow.also.split())]:
        name = f"{workflow.name}-{setup or way}"
        marks = [pytest.mark.cluster(spur=SPUR)] if setup == "spur" else []
        if SPUR or setup != "spur":
            yield (pytest.param if name in QUICK else thorough)(workflow, way, setup, id=name, marks=marks)


@needs_act
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("workflow", "way", "setup"), [case for workflow in WORKFLOWS for case in cases(workflow)])
def test_a_workflow_does_the_same(cluster, workflow, way, setup):
    start_github(cluster)
    if setup == "nfs":
        cluster.keep_state_on_nfs()
    transport = "paramiko" if setup == "paramiko" else "openssh"
    remote = Act(cluster, workflow.edited(way), remote=True, branch=workflow.branch, transport=transport)
    remote.wait()
    print(remote.log)  # pytest shows it after a failure
    remote.assert_nothing_left()
    runner = Act(cluster, workflow.edited("plain"), remote=False, branch=workflow.branch)
    runner.wait()
    plain, ours = facts_of(runner), facts_of(remote)
    failed = {fact.split("/")[1] for fact, value in plain.items() if "/" in fact and value == "failure"}
    assert failed == set(filter(None, workflow.fails.split(", "))), runner.log

    problems, met = [], set()
    for fact in plain | ours:
        values = plain.get(fact), ours.get(fact)
        if values[0] != values[1]:
            reasons = {name for name, it in IN_WORKFLOWS.items() if it.covers("", workflow.name, way, fact, *values)}
            met |= reasons
            if not reasons:
                problems.append(f"{fact}: {changed_lines(*values)!r:.600}")
    report = "\n".join(problems[:25])
    assert not report, report
    assert {name for name, intended in IN_WORKFLOWS.items() if intended.is_due("", workflow.name)} <= met


def changed_lines(plain, ours):
    lines = (["(absent)"] if value is None else value.splitlines() for value in (plain, ours))
    return list(difflib.unified_diff(*lines, n=0, lineterm=""))[3:]
