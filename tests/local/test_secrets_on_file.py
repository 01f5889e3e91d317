"""A CI step's values are on file only for the user, and only until they are read or nobody can come for them."""

import signal
import stat

import pytest

from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs.steps import Order, StepFolder
from tests.leaks import files_holding
from tests.waiting import until

WRITES = """sh -c 'echo "key=$VALUE" >>$GITHUB_OUTPUT; touch started; until [ -e go ]; do sleep 0.05; done'"""


@pytest.fixture
def holding_the_value(tmp_path):
    return lambda: files_holding("swordfish", tmp_path / "state")


@pytest.fixture
def client(spawn, tmp_path):
    (tmp_path / "output").touch()
    step = "GITHUB_ACTIONS=true GITHUB_RUN_ID=1 GITHUB_OUTPUT=output"
    started = spawn(f"env {step} VALUE=swordfish aicrun submit --ci-context --env VALUE -- {WRITES}")
    until((tmp_path / "started").exists)
    return started


def await_closing(tmp_path):
    return until(lambda: next(tmp_path.glob("state/runs/*/closed.json"), None)).parent


@pytest.mark.parametrize(
    ("then", "code", "arrives"), [("comes back", 0, True), ("is too late", 75, False), ("dies", -9, False)]
)
def test_the_files_wait_for_a_client_that_is_away(sh, client, holding_the_value, tmp_path, then, code, arrives):
    client.send_signal(signal.SIGSTOP)
    (tmp_path / "go").touch()
    run = await_closing(tmp_path)
    assert sh("aicrun cleanup --orphans").returncode == 0
    [file] = holding_the_value()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (run, run / "secrets", file)] == [0o700, 0o700, 0o600]
    if then == "is too late":
        assert sh(f"aicrun cleanup --run {run.name}").returncode == 0
    client.send_signal(signal.SIGKILL if then == "dies" else signal.SIGCONT)
    assert client.wait() == code, client.stderr.read()
    if then == "dies":
        assert "removed the unread secrets" in sh("aicrun cleanup --orphans").stdout
    assert ("key=swordfish\n" in (tmp_path / "output").read_text()) == arrives and holding_the_value() == []


@pytest.mark.parametrize(("number", "arrives"), [(signal.SIGTERM, True), (signal.SIGKILL, False)])
def test_a_cancelled_run_hands_its_files_back_or_removes_them(client, holding_the_value, tmp_path, number, arrives):
    client.send_signal(number)
    client.wait()
    run = await_closing(tmp_path)
    assert list(run.glob("execs/*/marks/written.json"))
    assert ("key=swordfish\n" in (tmp_path / "output").read_text()) == arrives and holding_the_value() == []


def test_an_order_goes_when_it_is_read_and_else_with_its_run(sh, holding_the_value, tmp_path):
    root = Store(tmp_path / "state").open(sh("aicrun alloc").stdout.strip())
    try:
        read, unread = StepFolder(root, "read"), StepFolder(root, "unread")
        order = Order("token", env={"VALUE": "swordfish"})
        for step in (read, unread):
            step.create()
            assert not step.give(order) and step.claim() and step.give(order)
        assert read.take_order() == order
        assert read.give(order)  # as after a reconnect
        assert [path.name for path in holding_the_value()] == ["unread.order.json"]
    finally:
        root.cancel(Verdict.cancelled("the test is over"))
    await_closing(tmp_path)
    assert holding_the_value() == []
