"""`aicrun doctor` goes the way that a user's command would, and names what the site does differently."""

import json

import pytest

from tests.variants import thorough


def examine(cluster, line="aicrun doctor", user="ci"):
    done = cluster.run(f"{line} --json", user)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == any(check["result"] == "failed" for check in checks.values())
    return checks


def unwell(checks):
    return {name: check["result"] for name, check in checks.items() if check["result"] != "ok"}


@pytest.mark.parametrize(
    ("line", "sees"),
    [
        ("aicrun doctor", "renderD128"),
        thorough("srun --gpus 1 aicrun doctor", "renderD128"),
        thorough("aicrun doctor --scheduler local", "no GPU"),
    ],
)
def test_a_failing_command_and_a_container_go_the_real_way(cluster, line, sees):
    cluster.neighbour()
    checks = examine(cluster, line)
    assert unwell(checks) == {}
    assert checks["container"]["detail"].endswith(f"saw {sees}") and "reported as 3" in checks["verdict"]["detail"]
    assert cluster.json("aicrun nodes --json")["nodes"] == []
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_shims_that_would_be_passed_over_are_mended(cluster):
    examine(cluster)
    cluster.sh(f"chmod a-x {cluster.state}/shims/*/docker")
    checks = examine(cluster)
    assert unwell(checks) == {} and "went through the shims" in checks["container"]["detail"]


def test_a_wrong_verdict_is_noticed(cluster):
    lying = cluster.wrap("scontrol", '$real "$@" | sed s/JobState=FAILED/JobState=TIMEOUT/; exit')
    assert unwell(examine(cluster, f"{lying} aicrun doctor")) == {"verdict": "failed"}


@pytest.mark.parametrize(("mode", "says"), [thorough("755", "root is nobody"), ("700", "is closed to others")])
@pytest.mark.cold
def test_root_squash_is_named_and_the_log_delay_is_reported(cluster, mode, says):
    cluster.keep_state_on_nfs()
    cluster.sh(f"mkdir -m {mode} {cluster.state}")
    checks = examine(cluster)
    assert unwell(checks).keys() - {"log delay"} == {"root_squash"} and says in checks["root_squash"]["detail"]
    assert "took at most" in checks["log delay"]["detail"]
    cluster.assert_nothing_left()


def test_noexec_and_kill_user_processes_are_named(cluster):
    cluster.sh("mkdir inert; mount -t tmpfs -o noexec,mode=777 none inert", "root")
    cluster.afterwards("umount inert")
    cluster.write("bin/loginctl", "#!/bin/sh\necho KillUserProcesses=yes")  # the VM suite has the real one
    checks = examine(cluster, "AICRUN_STATE_DIR=inert/x PATH=$PWD/bin:$PATH aicrun doctor --no-job")
    assert unwell(checks) == {"noexec": "warning", "logouts": "warning"}
