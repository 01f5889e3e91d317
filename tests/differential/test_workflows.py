"""A workflow that works on a plain runner does the same on a runner that has nothing but SSH, once it has an alloc step."""

import pytest

from tests.differential.intended import IN_WORKFLOWS
from tests.differential.workflow_runs import WORKFLOWS, facts_of
from tests.rig.act import Act, needs_act, start_github
from tests.variants import thorough

QUICK = {"container-alone", "shells-alone", "cache-first", "version-alone"}
CASES = [
    (pytest.param if name in QUICK else thorough)(workflow, way, id=name)
    for workflow in WORKFLOWS
    for way in workflow.ways.split()
    for name in [f"{workflow.name}-{way}"]
]


@needs_act
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("workflow", "way"), CASES)
def test_a_workflow_does_the_same(cluster, workflow, way):
    start_github(cluster)
    remote = Act(cluster, workflow.edited(way), remote=True, branch=workflow.branch)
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
                problems.append(f"{fact}: {values[0]!r:.600} has become {values[1]!r:.600}")
    assert not problems, "\n".join(problems[:25])
    assert {name for name, intended in IN_WORKFLOWS.items() if intended.is_due("", workflow.name)} <= met
