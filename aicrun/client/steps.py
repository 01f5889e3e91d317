"""What `step` and `shell` share: send an order into a run, and see it through."""

import os
import signal
import stat
import termios
import threading
import time
import tty
from pathlib import Path
from typing import Any

from aicrun import fs, messages, trace, waiting
from aicrun.ci import runner as ci
from aicrun.client import addresses, following, forwarding
from aicrun.client.following import ClientWatchdog
from aicrun.client.viewer import Viewer, command_line, counting_losses
from aicrun.errors import AicrunError, UsageError, describe
from aicrun.head.frames import Subscription
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.steps import Order, Screen
from aicrun.settings import Settings

# MOVED:
# The user's end of a shell or step: what is typed or piped in, and the size of the window.


_BLOCK = 1 << 16
_LOOK_EVERY = 0.2


class InputForwarder:
    """It takes the terminal only once the shell starts. Until then ssh may prompt, and Ctrl-C cancels."""

    def __init__(self, view: Viewer, *, takes_terminal: bool) -> None:
        self.view = view
        has_terminal = takes_terminal and os.isatty(0) and os.isatty(1)
        self.screen = Screen(os.environ.get("TERM", "dumb"), *_size()) if has_terminal else None
        self._position, self._is_at_end = 0, False
        self._modes: list[Any] | None = None
        self._has_begun = False
        view.handlers["started"] = lambda _: self._begin()

    def __enter__(self) -> "InputForwarder":
        return self

    def __exit__(self, *_: object) -> None:
        if self._modes:
            messages.redirect(messages.to_stderr)
            with trace.ignoring(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._modes)

    def _begin(self) -> None:
        if self._is_at_end:  # the last connection may have lost that news
            self.view.feed("keys", b"%d " % self._position)
        if self._has_begun:
            return
        self._has_begun = True
        if self.screen:
            self._modes = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            messages.redirect(_in_raw_mode)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        size = self.screen and self.screen[1:]
        while not self._is_at_end:
            if size and size != _size():
                size = _size()
                self._feed("size", b"%d %d" % size)
            if waiting.ready(0, _LOOK_EVERY):
                typed = b""
                with trace.ignoring(OSError):
                    typed = os.read(0, _BLOCK)
                if not typed and self.screen:  # the terminal has gone
                    signal.raise_signal(signal.SIGHUP)
                self._feed("keys", b"%d %s" % (self._position, typed))
                self._position, self._is_at_end = self._position + len(typed), not typed

    def _feed(self, kind: str, data: bytes) -> None:
        while not self.view.feed(kind, data):
            time.sleep(_LOOK_EVERY)


def _size() -> tuple[int, int]:
    with trace.ignoring(OSError):
        columns, rows = os.get_terminal_size(1)
        return rows, columns
    return 0, 0


def _in_raw_mode(level: str, text: str) -> None:
    for line in messages.printable(f"aicrun: {text}").splitlines():
        messages.write_line(f"\r{line}\r")


_LONGEST_SCRIPT = 4 << 20


def step(
    key: str,
    chosen: dict[str, Any],
    cmd: tuple[str, ...],
    file: str,
    env: tuple[str, ...] = (),
    collect: tuple[str, ...] = (),
    collect_to: str = "",
) -> int:
    if collect:
        from aicrun.head.collect import validate

        validate(collect)
    view = Viewer(Path(collect_to))
    order = Order(files.new_token(), cmd, _script(file) if file else None, forwarding.values(env), collect=collect)
    courier = forwarding.StepFiles(view) if ci.on_runner() else None
    if courier:
        order = order._replace(ci=courier.context, env=courier.variables | (order.env or {}))
    # A terminal is left alone, so that a step can run in the background.
    order = order._replace(timeout=chosen.get("timeout", 0), reads=not (file or stat.S_ISCHR(os.fstat(0).st_mode)))
    order = order._replace(stall=chosen.get("stall_timeout", 0))
    if order.reads:
        InputForwarder(view, takes_terminal=False)
    attended = _see_through(key, order, chosen, view, wants_folders=bool(courier and forwarding.mirror_folders(view)))
    assert attended.verdict
    verdict = counting_losses(attended.verdict, _losses(view, chosen, collect))
    if courier:
        verdict = courier.checked(verdict)
        courier.deliver()
    _tell(verdict)
    return attended.exit_code(verdict)


def shell(key: str, cmd: tuple[str, ...], container: str, **flags: Any) -> int:
    chosen, view = addresses.chosen_for(key, flags), Viewer(Path())
    with InputForwarder(view, takes_terminal=True) as keyboard:
        order = Order(files.new_token(), cmd, reads=True, is_shell=True, screen=keyboard.screen, container=container)
        attended = _see_through(key, order, chosen, view)
    assert attended.verdict
    verdict = counting_losses(attended.verdict, view.lost_output())
    _tell(verdict._replace(findings=()))
    return attended.exit_code(verdict)


def _losses(view: Viewer, chosen: dict[str, Any], patterns: tuple[str, ...]) -> list[str]:
    """Return the lines that say what of a step was not delivered, and where it is. Its files are kept from going."""
    host, output, results = chosen.get("host", ""), view.lost_output(), view.lost_files()
    there = f"{host}:" if host else ""
    if output:
        output.append(f"It is in the files log and err in {there}{view.path}")
    if results:
        from aicrun.remote import operations

        flags = [f"--collect={pattern}" for pattern in patterns]
        again = command_line("step", host, "--in", view.key, *flags, "--collect-to", "DIR", "--", "true")
        results.append(f"To fetch them: {again}")
        try:
            if kept := operations.call("pin worktree", chosen, key=view.key):
                results.append(f"Once the allocation has ended, they are in {there}{kept}")
        except (AicrunError, OSError) as error:
            results.append(f"They may go with the allocation, whose worktree could not be kept: {describe(error)}")
    return output + results


def _see_through(
    key: str, order: Order, chosen: dict[str, Any], view: Viewer, *, wants_folders: bool = False
) -> following.Outcome:
    mine = Settings(**chosen)
    # Nobody can come back for a step, so it ends at the latest when its client would have given up.
    lease = following.lease_of(mine) or (mine.reconnect_timeout if mine.host and mine.lease < 0 else 0)
    order = order._replace(lease=lease, grace=chosen.get("grace"), merged=os.path.sameopenfile(1, 2))
    minder = ClientWatchdog(chosen, "cancel step", {"key": key, "token": order.token})
    attended = following.follow(Subscription(key, step=order, wants_folders=wants_folders), chosen, view, lease)
    if attended.saw_end or not view.key:
        minder.dismiss()
    return attended


def _script(file: str) -> str:
    try:
        return os.fsdecode(fs.read(file, _LONGEST_SCRIPT))
    except OSError as error:
        raise UsageError(f"cannot read {describe(error)}.", "A command goes after `--`.") from None


def _tell(verdict: Verdict) -> None:
    """A command that fails has spoken for itself, as it has under exec."""
    if verdict.code and (verdict.findings or verdict.source != "command"):
        messages.error(*verdict.explain())
