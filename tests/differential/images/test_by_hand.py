"""What works under a hand-written container line, or under plain srun, does the same with --in-image and --per-node."""

import os
import re

import pytest

from tests.differential.images import ways
from tests.differential.images.cases import HOST, IN_IMAGE, INTENDED, PER_NODE
from tests.rig.cluster import TOOLS
from tests.variants import thorough_except

pytestmark = pytest.mark.cluster(constrain="no", networked="yes")

CASES = {
    f"{name}-{engine}": (case, None if engine == HOST else engine)
    for name, case in (IN_IMAGE | PER_NODE).items()
    for engine in case.engines.split()
}
QUICK = ("git-docker", "mpich-docker", "files-podman", "files-apptainer")


@pytest.mark.parametrize("name", thorough_except(CASES, *QUICK))
def test_a_command_does_the_same(cluster, name):
    case, engine = CASES[name]
    places = ways.PREFIXES | {"apptainer": TOOLS / "bin/apptainer"}
    for needed in places.keys() & {*case.needs.split(), engine}:
        if not os.path.exists(places[needed]):
            pytest.skip(f"{needed} is not installed")
    cluster.neighbour(3)
    plain = ways.by_hand(cluster, case, engine)
    assert re.search(case.gives, str(plain)), f"it does not work by hand:\n{plain}"
    ours = ways.under_aicrun(cluster, case, engine)
    report = f"by hand:\n{plain}\nunder aicrun:\n{ours}"
    if case.differs:
        assert re.search(INTENDED[case.differs], str(ours)) and not re.search(case.gives, str(ours)), report
    else:
        assert (ours.code, ours.files) == (plain.code, plain.files), report
        assert case.per_node or ours.output == plain.output, report  # ranks print in any order
        assert "aicrun: warning" not in ours.said, report
    cluster.assert_nothing_left()
    assert not cluster.sh("find /var/tmp -maxdepth 2 -path '*/aicrun-4242/run-*'", "root")
