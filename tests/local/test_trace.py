"""--debug, and the secrets that nothing may show or inherit."""

import re

import pytest

from aicrun import secrets


def test_client_session_and_job_all_speak_and_the_log_stays_the_commands(sh):
    done = sh("aicrun submit --debug -- sh -c 'echo out; kill -USR1 $PPID; sleep 5'")
    assert done.stdout == "out\n"
    lines = re.findall(r"(?m)^aicrun: debug: \d\d:\d\d:\d\d\.\d{3} (\w+)@\S+\[\d+\] (.*)", done.stderr)
    for party, said in [
        ("client", "wrote .*/run.json"),
        ("session", "wrote .*/verdict.json"),
        ("job", "started sh"),
        ("job", "got SIGUSR1"),
        ("job", r"ignored at aicrun\.[\w.]+:\d+: \w+Error"),
    ]:
        assert any(who == party and re.match(said, text) for who, text in lines), (party, said, done.stderr)


def test_without_the_flag_there_is_no_trace(sh, tmp_path):
    assert "debug" not in sh("aicrun submit -- true").stderr
    assert not [path for path in (tmp_path / "state").rglob("events") if "debug" in path.read_text()]


@pytest.mark.parametrize("line", ["exec --debug --gpus 99 -- true", "submit --debug -p nowhere -- true"])
def test_an_error_that_becomes_a_verdict_has_one_traceback(sh, line):
    done = sh(f"aicrun {line}")
    assert done.returncode == 125 and done.stderr.count("Traceback") == 1, done.stderr


def test_the_trace_holds_no_secret(sh):
    secret = "KEPT=hunter2a AICRUN_REPO_TOKEN=hunter2b no_proxy=*"
    done = sh(f"{secret} aicrun submit --debug --env KEPT --repo http://127.0.0.1:1/r -- true --password hunter2c")
    assert "git clone" in done.stderr and "hunter2" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("sbatch --export=ALL,TOKEN=abc,B=c x", "sbatch --export=ALL,TOKEN=***,B=*** x"),
        ("--export=ALL,api_key=two words,B=c", "--export=ALL,api_key=***,B=***"),
        ("fetch https://me:abc@host/r", "fetch https://host/r"),
        ("--env=HIP_VISIBLE_DEVICES=0 --gpus=2", "--env=HIP_VISIBLE_DEVICES=0 --gpus=2"),
    ],
)
def test_what_is_scrubbed(line, shown):
    assert secrets.scrubbed(line) == shown


@pytest.mark.parametrize("verb", ["exec", "exec --gpus 0", "submit", "run"])
def test_no_command_inherits_aicruns_own_secrets(sh, verb):
    done = sh(f"AICRUN_REPO_TOKEN=hunter2 AICRUN_SSH_KEY=hunter2 aicrun {verb} -- env")
    assert "AICRUN_RUN=" in done.stdout and "hunter2" not in done.stdout
