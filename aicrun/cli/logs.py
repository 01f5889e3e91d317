import os
import threading
import time
from pathlib import Path
from typing import Any

import click

from aicrun import messages
from aicrun.cli import flags


@click.command("logs", epilog="\b\nExample:\n  aicrun logs -f --exit-status --host head KEY")
@click.argument("key")
@click.option("-f", "--follow", is_flag=True, help="Stay until the run ends. Leaving does not cancel it.")
@click.option("--exit-status", is_flag=True, help="Exit with the run's verdict; with 1 if it has none yet.")
@click.option("--collect-to", metavar="DIR", help="Also fetch the files that the run has collected.")
@flags.host
@flags.debug
def command(key: str, follow: bool, exit_status: bool, collect_to: str | None, **rest: Any) -> int:
    """Show a run's log, and its verdict."""
    from aicrun.client import addresses, viewer
    from aicrun.head.frames import Subscription

    request = Subscription(key, follow=follow, wants_files=bool(collect_to))
    chosen = addresses.chosen_for(key, rest)
    attachment, view = viewer.attach(request, chosen), viewer.Viewer(Path(collect_to or "."))

    def stay_in_touch() -> None:
        while True:
            time.sleep(1)
            attachment.renew()

    threading.Thread(target=stay_in_touch, daemon=True).start()
    verdict = view.show(attachment, lambda: os._exit(141))
    if verdict is None:
        messages.note(f"run {key} has no verdict yet")
    else:
        first, *details = verdict.explain()
        messages.note(f"{verdict.word} (exit {verdict.code}): {first}", *details)
    if losses := view.losses(chosen.get("host", "")):
        messages.error(*losses)
    code = verdict.code if verdict else 1
    return code if exit_status and code else int(bool(losses))
