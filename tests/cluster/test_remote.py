"""--host, against the real sshd, with both transports."""

import json
import re
import shlex

import pytest

from tests.leaks import files_holding
from tests.rig.cluster import STUBBORN, seen
from tests.rig.runner import Runner
from tests.variants import thorough
from tests.waiting import until

COUNTER = 'python3 -uc \'import itertools, os, time\nfor n in itertools.count():\n  print(n, 500 * "x"); time.sleep(0.002)\n  if os.path.exists("{}/go"): print("last", n); exit(5)\''


both_transports = pytest.mark.parametrize("runner", ["openssh", "paramiko"], indirect=True)


@pytest.fixture(params=["openssh", thorough("paramiko")])
def runner(request, cluster):
    return Runner(cluster, request.param)


def copies(cluster):
    """The archives of aicrun, and any drafts."""
    return list(cluster.path(f"{cluster.state}/code").glob("*code-*"))


def assert_every_line_once(output):
    *lines, last = output.splitlines()
    assert lines == [f"{n} {500 * 'x'}" for n in range(int(last.split()[1]) + 1)]


@pytest.mark.cold
def test_it_ships_itself_once_and_the_shims_and_guard_work_from_there(cluster, runner):
    cluster.neighbour()
    script = "docker run --rm --device /dev/dri rig/rocm hsa-agents; docker ps; aicrun gpus"
    runs = [runner.spawn(f"exec aicrun submit --host head --gpus 2 -w node1 -- sh -c '{script}'") for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert all(
        len(seen(run.stdout)) == 2 and "aicrun-guard-" in run.stdout and "Evidence" in run.stdout for run in runs
    )
    [copy] = copies(cluster)
    before = copy.stat().st_ino
    assert runs[0].key in runner.sh("aicrun status --host head")
    cluster.sh("aicrun submit -- true")  # an installation on the head node has the same content
    assert copies(cluster) == [copy] and copy.stat().st_ino == before


def test_arguments_arrive_unchanged(cluster, runner):
    arguments = ["a b", "", 'it\'s "quoted"', "two\nlines", "größe €", "$(touch pwned) `x` *", "--host"]
    printer = "python3 -c 'import json, sys; print(json.dumps(sys.argv[1:]))'"
    cluster.write("call", f"exec aicrun $1 --host head -- {printer} {shlex.join(arguments)} $'\\xff'")
    for verb in ("submit", "run"):
        assert json.loads(runner.sh(f"bash call {verb}")) == [*arguments, "\udcff"]


@both_transports
def test_a_forwarded_value_is_in_no_argument_list_record_or_log(cluster, runner):
    cluster.write("secret", "swordfish with\nlines")
    run = runner.spawn(
        "TOKEN=$(cat secret) exec aicrun submit --host head --env TOKEN -- sh -c 'echo \"$TOKEN\" | md5sum; sleep 300'"
    )
    run.await_output(cluster.sh("(cat secret; echo) | md5sum").split()[0])
    assert "swordfish" not in cluster.sh("ps -eww -o args; scontrol show job", "root")
    assert files_holding("swordfish", cluster.path(cluster.state)) == []


@both_transports
def test_collect_brings_files_back_also_on_failure(cluster, runner):
    repo, commit = cluster.repository(
        {"test.sh": "#!/bin/sh\nmkdir -p out/deep; echo report >out/deep/a.xml; ln -s /etc/passwd out/b.xml; exit 1"}
    )
    done = runner.run(f"aicrun submit --host head --repo {repo} --ref {commit} --collect 'out/**/*.xml' -- ./test.sh")
    assert done.returncode == 1 and "leads out of" in done.stderr
    assert cluster.sh("cd aicrun-results; find . -type f; cat out/deep/a.xml") == "./out/deep/a.xml\nreport\n"
    cluster.assert_nothing_left()


@pytest.mark.parametrize("fault", ["USR1", thorough("USR2")], ids=["cut", "stalled"])
@both_transports
def test_a_broken_connection_loses_and_repeats_no_byte(cluster, runner, fault):
    relay = runner.proxy()
    run = runner.spawn(f"AICRUN_SSH_TIMEOUT=4 exec aicrun submit --host head -- {COUNTER.format(cluster.cwd)}")
    for times in (1, 2):
        size = len(run.stdout)
        until(lambda size=size: len(run.stdout) > size + 50_000)
        relay.signal(fault)
        until(lambda times=times: run.stderr.count("connected to head again") >= times)
    cluster.write("go", "")
    assert run.wait() == 5
    assert_every_line_once(run.stdout)


def test_a_reconnect_adopts_a_run_whose_session_died(cluster, runner):
    run = runner.spawn(f"exec aicrun submit --host head -- {COUNTER.format(cluster.cwd)}")
    run.await_output("100 x")
    cluster.kill("KILL", *cluster.processes("_session|stdin.buffer"))
    run.await_output("a new one takes over")
    cluster.write("go", "")
    assert run.wait() == 5
    assert_every_line_once(run.stdout)


def test_outside_ci_a_run_outlives_its_client_and_logs_gets_back_in(cluster, runner):
    run = runner.spawn(f"exec aicrun submit --host head -- {COUNTER.format(cluster.cwd)}")
    run.await_output("100 x")
    run.signal("KILL")
    reader = runner.spawn(f"exec aicrun logs -f --exit-status --host head {run.key}")
    reader.await_output("200 x")
    cluster.write("go", "")
    assert reader.wait() == 5
    assert_every_line_once(reader.stdout)


def test_a_runner_that_vanishes_loses_its_lease(cluster, runner):
    relay = runner.proxy()
    settings = "AICRUN_SSH_TIMEOUT=3 AICRUN_RECONNECT_TIMEOUT=1"
    run = runner.spawn(
        f"{settings} exec aicrun submit --host head --lease 4 --grace 1 -- docker run rig/busybox {STUBBORN}"
    )
    run.await_output("started\n")
    cluster.write("down", "")
    relay.signal("USR2")
    assert run.wait() == 75 and f"aicrun logs -f --host head {run.key}" in run.stderr
    until(lambda: not (cluster.jobs() or cluster.containers()))
    relay.signal("USR1")
    cluster.assert_nothing_left()
    assert "nothing was heard from the runner" in cluster.sh(f"aicrun status {run.key}")


def test_the_other_commands_work_from_afar(cluster, runner):
    key = runner.sh("aicrun submit --host head --detach -- sleep 300").strip()
    [job] = json.loads(runner.sh(f"aicrun status --host head --json {key}"))["runs"][0]["jobs"]
    assert f"cancelled job {job}" in runner.sh(f"AIC_SPUR_HOST=$' head\\r\\n' aicrun cleanup --job {job}")
    checks = json.loads(runner.sh("aicrun doctor --host head --json --snapshot node.json"))["checks"]
    assert {"ssh", "scheduler", "shared state", "GPU mapping", "docker", "guard"} <= {
        c["name"] for c in checks if c["result"] == "ok"
    }
    assert "renderD130" in runner.sh("aicrun gpus --snapshot node.json")
    runner.sh("aicrun submit --host head -w node1 -- true")
    assert "node1" in runner.sh("aicrun nodes --host head")
    assert runner.run("aicrun logs --host head no-such-run").returncode == 1


def test_a_noisy_login_and_a_c_shell(cluster, runner):
    cluster.sh(
        "sed -i '/^ci:/s,/bin/bash,/bin/tcsh,' /etc/passwd; echo 'echo -n \"log 99 Welcome\"; echo oops >/dev/stderr' >/home/ci/.cshrc",
        "root",
    )
    cluster.afterwards("sed -i '/^ci:/s,/bin/tcsh,/bin/bash,' /etc/passwd; rm /home/ci/.cshrc")
    assert runner.sh("aicrun submit --host head -- echo only this") == "only this\n"


@both_transports
def test_a_jump_host_from_an_included_configuration(cluster, runner):
    cluster.write(
        "hosts",
        "Host inner\n  HostName 127.0.0.1\n  User ci\n  ProxyJump ci@head\n  Port 22\n  HostKeyAlias head\n",
        mode=0o644,
    )
    cluster.sh(f"chown root hosts; echo Include {cluster.cwd}/hosts >config", "root")
    assert runner.sh("AICRUN_SSH_CONFIG=config aicrun run --host inner -- hostname") == "head\n"


ONE_JUMP = "Host inner\n ProxyJump first\n"
TWO_JUMPS = "Host inner\n ProxyJump second\nHost second\n ProxyJump first\n"  # tests/local/test_ssh.py has more routes


def jump(cluster, runner, route, known, everywhere=""):
    """All three hosts are the one sshd, but each needs an entry of its own."""
    names = "".join(f"Host {name}\n HostKeyAlias {name}\n" for name in ("inner", "first", "second"))
    common = f"Host *\n HostName 127.0.0.1\n User ci\n UserKnownHostsFile /dev/null\n {everywhere}\n"
    cluster.write("my 100% config", route + names + common, mode=0o644)
    key = (cluster.dir / "ssh/host_key.pub").read_text()
    cluster.write("global", f"second {key}", mode=0o644)
    settings = f"AICRUN_SSH_CONFIG='my 100% config' AICRUN_SSH_KNOWN_HOSTS='{known} {key}'"
    return runner.run(f"{settings} aicrun status --host inner")


def test_a_jump_host_must_be_known_from_the_variable_or_from_the_global_file(cluster, runner):
    done = jump(cluster, runner, TWO_JUMPS, "inner,first", f"GlobalKnownHostsFile {cluster.cwd}/global")
    assert done.returncode == 0, done.stderr
    done = jump(cluster, runner, TWO_JUMPS, "inner,first", "StrictHostKeyChecking no")
    assert done.returncode == 1 and "Host key verification failed" in done.stderr, done.stderr


@pytest.mark.thorough
def test_a_host_whose_canonical_name_brings_the_jump_host(cluster, runner):
    cluster.change("/etc/hosts", cluster.sh("cat /etc/hosts") + "127.0.0.1 short.corp short.corp.")
    route = "CanonicalizeHostname yes\nCanonicalDomains corp\nHost *.corp\n ProxyJump first\n User ci\n"
    cluster.write("config", route + "Host first\n HostName 127.0.0.1\n HostKeyAlias first\n User ci\n", mode=0o644)
    key = (cluster.dir / "ssh/host_key.pub").read_text()
    runner.sh(f"AICRUN_SSH_CONFIG=config AICRUN_SSH_KNOWN_HOSTS='first,short.corp {key}' aicrun status --host short")


@pytest.mark.thorough
def test_a_shared_connection_through_a_jump_host_is_still_used(cluster):
    runner = Runner(cluster)
    shared = f"ControlPath {cluster.cwd}/%C"
    assert jump(cluster, runner, ONE_JUMP, "inner,first", shared).returncode == 0
    cluster.sh("sed 's/%C/%C\\n StrictHostKeyChecking no/' my*config >lax")
    runner.sh("ssh -F lax -fNM inner >/dev/null 2>&1")
    done = jump(cluster, runner, ONE_JUMP, "nobody", shared)
    assert done.returncode == 0, done.stderr


def python_with_a_fault(cluster, fault):
    """A remote Python that runs `fault` before it opens each file under a code/ of the test's."""
    script = f"""
        #!/usr/bin/python3 -I
        import itertools, os, sys, threading, time
        opened, one_at_a_time = itertools.count(), threading.Lock()
        def hook(event, arguments):
            path = os.path.realpath(str(arguments[0])) if event == "open" else ""
            if path.startswith("{cluster.cwd}") and "/code/" in path:
                with one_at_a_time:
                    {fault}
        sys.addaudithook(hook)
        exec(sys.argv[-1], {{"__name__": "__main__"}})
    """
    return f"AICRUN_REMOTE_PYTHON={cluster.write('faulty-python', script)}"


@pytest.mark.thorough
@pytest.mark.cold
def test_a_slow_file_server_is_not_taken_for_silence(cluster, runner):
    python = python_with_a_fault(cluster, "time.sleep(0.03)")
    runner.sh(f"{python} AICRUN_SSH_TIMEOUT=4 aicrun status --host head")
    assert len(copies(cluster)) == 1


@pytest.mark.thorough
@pytest.mark.cold
def test_a_file_server_that_hangs_is_still_noticed(cluster):
    python = python_with_a_fault(cluster, "time.sleep(300)")
    done = Runner(cluster).run(f"{python} AICRUN_SSH_TIMEOUT=4 aicrun status --host head")
    assert "has been silent" in done.stderr


@pytest.mark.cold
def test_a_copy_that_is_damaged_is_sent_again(cluster):
    runner = Runner(cluster)
    runner.sh("aicrun status --host head")
    cluster.sh("dd if=/dev/zero of=$(ls state/code/*) bs=64K seek=1 count=15 conv=notrunc")
    assert runner.sh("aicrun submit --host head -- echo whole") == "whole\n"
    assert len(copies(cluster)) == 1


@pytest.mark.cold
def test_jobs_work_from_the_state_directory_that_the_head_node_names(cluster):
    cluster.change("/home/ci/.config/aicrun/aicrun.toml", f'state_dir = "{cluster.state}"')
    script = "rm -r ~/.local/state/aicrun/code; aicrun gpus --json; cat /proc/$PPID/cmdline"
    shown = cluster.sh(f"aicrun submit --host head --gpus 1 -- sh -ec '{script}'", "other")
    [copy] = copies(cluster)
    assert "renderD" in shown and f"{cluster.state}/code/{copy.name}" in shown


def test_sshs_own_error_is_shown(cluster, runner):
    cluster.write("config", "User root\n", mode=0o644)
    done = runner.run("AICRUN_SSH_CONFIG=config aicrun submit --host head -- true")
    assert done.returncode == 125 and re.search("Permission denied|Authentication failed", done.stderr), done.stderr


@pytest.mark.cold
def test_a_missing_python_is_named_and_a_setting_mends_it(cluster, runner):
    done = runner.run("AICRUN_REMOTE_PYTHON=python9 aicrun submit --host head -- true")
    assert done.returncode == 125 and "Python 3.10" in done.stderr
    runner.sh("AICRUN_REMOTE_COMMAND=aicrun aicrun submit --host head -- true")
    assert len(list(cluster.path(f"{cluster.state}/code").glob(".installation-*"))) == 1  # a shipped copy makes none


def test_a_runner_with_no_ssh_and_its_key_in_a_variable(cluster):
    secrets = 'AICRUN_SSH_KEY=$(cat ~/.ssh/id_ed25519) AICRUN_SSH_KNOWN_HOSTS="@cert-authority * x\n$(cat ~/.ssh/known_hosts)"'
    line = f"{secrets} HOME=/nowhere PATH=/run/rig/bin aicrun run --host ci@head -- sh -c 'whoami; echo ${{AICRUN_SSH_KEY-no key}}'"
    assert Runner(cluster, "auto").sh(line) == "ci\nno key\n"


def test_doctor_notices_a_state_directory_that_the_nodes_do_not_share(cluster):
    private = f"mkdir private; mount -t tmpfs -o mode=777 none private; AICRUN_STATE_DIR={cluster.cwd}/private/state"
    done = cluster.run(
        f"unshare -m sh -c '{private} HOME=/home/ci setpriv --reuid ci --regid ci --init-groups aicrun doctor'", "root"
    )
    assert done.returncode == 1 and "failed  shared state" in done.stdout and "fix: Set AICRUN_STATE_DIR" in done.stdout
