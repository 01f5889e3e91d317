"""What `step` and `shell` share: send an order into a run, and see it through."""

import os
import stat
from pathlib import Path
from typing import Any

from aicrun import fs, messages
from aicrun.ci import runner as ci
from aicrun.client import addresses, attendance, forwarding
from aicrun.client.keyboard import Keyboard
from aicrun.client.minder import Minder
from aicrun.client.viewer import Viewer, command_line, counting_losses
from aicrun.errors import AicrunError, UsageError, describe
from aicrun.head.frames import Subscription
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs.steps import Order
from aicrun.settings import Settings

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
    courier = forwarding.Courier(view) if ci.on_runner() else None
    if courier:
        order = order._replace(ci=courier.context, env=courier.variables | (order.env or {}))
    # A terminal is left alone, so that a step can run in the background.
    order = order._replace(timeout=chosen.get("timeout", 0), reads=not (file or stat.S_ISCHR(os.fstat(0).st_mode)))
    order = order._replace(stall=chosen.get("stall_timeout", 0))
    if order.reads:
        Keyboard(view, takes_terminal=False)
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
    with Keyboard(view, takes_terminal=True) as keyboard:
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
) -> attendance.Attended:
    mine = Settings(**chosen)
    # Nobody can come back for a step, so it ends at the latest when its client would have given up.
    lease = attendance.lease_of(mine) or (mine.reconnect_timeout if mine.host and mine.lease < 0 else 0)
    order = order._replace(lease=lease, grace=chosen.get("grace"), merged=os.path.sameopenfile(1, 2))
    minder = Minder(chosen, "cancel step", {"key": key, "token": order.token})
    attended = attendance.attend(Subscription(key, step=order, wants_folders=wants_folders), chosen, view, lease)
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
