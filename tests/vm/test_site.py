"""Accounting, logind, a reboot, and what doctor says of it all."""

import json

import pytest

from tests.vm.machines import SLOW
from tests.waiting import until

GATED = "sh -c 'echo started; until ls | grep -qx go; do sleep 1; done; exit $0'"


@pytest.fixture
def forgetful(site):
    conf = "/etc/slurm/slurm.conf"
    site.afterwards(f"sed -i /^MinJobAge/d {conf}; scontrol reconfigure", "root@head")
    site.afterwards(f"sed -i /^MinJobAge/d {conf}", "root@node1")
    site.on_both(f"echo MinJobAge=2 >>{conf}")
    site.sh("scontrol reconfigure", "root@head")


@pytest.fixture
def killing_logind(site):
    conf, restart = "/etc/systemd/logind.conf", "systemctl restart systemd-logind"
    site.afterwards(f"sed -i /^KillUserProcesses/d {conf}; {restart}; loginctl disable-linger ci", "root@head")
    site.sh(f"echo KillUserProcesses=yes >>{conf}; {restart}", "root@head")


def unwell(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return {check["name"] for check in json.loads(done.stdout)["checks"] if check["result"] != "ok"}


def test_runs_whose_jobs_were_purged_are_judged_by_accounting(site, forgetful):
    starts = [f"aicrun submit --detach {array} -- {GATED} 0" for array in ("", "--array 1-2")]
    keys = [site.sh(start).strip() for start in starts]
    site.sh(f"kill -KILL {' '.join(map(str, site.processes('head', '_session')))}; touch go")
    until(lambda: not site.sh("squeue -h -t all"), SLOW)
    for key in keys:
        site.sh(f"aicrun logs -f --exit-status {key}")


def test_a_job_outlives_a_logout_and_another_login_node_adopts_it(site, killing_logind):
    key = site.login(f"aicrun submit --detach -- {GATED} 3").stdout.strip()
    until(lambda: not site.processes("head", "_session"), SLOW)
    readers = [site.spawn(f"aicrun logs -f --exit-status {key}", "ci@node1") for _ in range(2)]
    for reader in readers:
        reader.await_output("takes over on node1"), reader.await_output("started\n")
    site.sh("touch go")
    assert [reader.wait() for reader in readers] == [3, 3]
    assert site.sh(f"cd state/runs/{key}/sessions; ls *.json").split() == ["1.json", "2.json"]


def test_with_linger_the_session_and_the_command_of_run_outlive_a_logout(site, killing_logind):
    site.sh("loginctl enable-linger ci", "root@head")
    done = site.login(f"setsid sleep 901 >/dev/null 2>&1 & aicrun run --detach -- {GATED} 3")
    until(lambda: not site.processes("head", "sleep 901"), SLOW)
    site.sh("touch go")
    followed = site.run(f"aicrun logs -f --exit-status {done.stdout.strip()}")
    assert followed.returncode == 3 and "takes over" not in followed.stderr, followed.stderr


def test_a_runner_whose_link_drops_gets_its_verdict(site, killing_logind):
    run = site.from_runner("submit", "--", "sh", "-c", f"cd {site.cwd}; {GATED} 3")
    run.await_output("started\n")
    [agent] = site.processes("head", "stdin.buffer")
    site.sh(f"kill -KILL {agent}")
    run.await_output("takes over")
    site.sh("touch go")
    assert run.wait() == 3, run.output


@pytest.mark.parametrize("site", ["vers=4.2", "vers=3"], indirect=True)
def test_doctor_passes_and_names_root_squash(site):
    assert unwell(site.run("aicrun doctor --json")) == {"root_squash", "limits"}
    site.assert_nothing_left()


def test_doctor_names_kill_user_processes_until_the_user_lingers(site, killing_logind):
    assert unwell(site.login("aicrun doctor --no-job --json")) == {"logouts"}
    site.sh("loginctl enable-linger ci", "root@head")
    assert unwell(site.login("aicrun doctor --no-job --json")) == set()


def test_a_job_outlives_a_reboot_of_its_login_node(site):
    run = site.spawn(f"aicrun submit -- {GATED} 3")
    key = run.await_output(r"aicrun: run (\S+)\n")[1]
    run.await_output("started\n")
    site.reboot_head()
    assert site.sh("aicrun cleanup --orphans") == f"adopted the run {key}\n"
    site.sh("touch go")
    assert site.run(f"aicrun logs -f --exit-status {key}").returncode == 3
    site.assert_nothing_left()
