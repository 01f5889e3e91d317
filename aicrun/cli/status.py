import shlex
from typing import Any

import click

from aicrun import messages, settings, text
from aicrun.cli import flags, printing


@click.command("status")
@click.argument("key", default="", metavar="[KEY]")
@click.option("--all", "everything", is_flag=True, help="Every run on record, not only the last ten that ended.")
@flags.as_json
@flags.host
@flags.debug
def command(key: str, everything: bool, as_json: bool, **rest: Any) -> None:
    """List your runs: what is running, and what ended lately."""
    from aicrun.admin.status import RunStatus
    from aicrun.records import files
    from aicrun.remote import operations

    answer = operations.call("status", settings.chosen(rest), key=key, everything=everything)
    runs = [files.decode(RunStatus, run) for run in answer]
    if as_json:
        printing.show_json({"runs": runs})
    elif not runs:
        messages.note("no runs on record")
    else:
        rows = [
            (
                run.key,
                run.state + ", leftovers" * bool(run.left),
                run.verdict.code if run.verdict else None,
                ",".join(run.jobs[:3]) + ",..." * (len(run.jobs) > 3),
                run.node,
                len(run.gpus),
                text.duration(round(run.age)),
                line if len(line := shlex.join(run.command).replace("\n", " ")) <= 60 else line[:57] + "...",
            )
            for run in runs
        ]
        printing.show_table(("Run", "State", "Exit", "Job", "Node", "GPUs", "Age", "Command"), rows, wrap="Command")
        if key:
            details = [*(runs[0].verdict.explain() if runs[0].verdict else ()), *runs[0].left, runs[0].url]
            click.echo(messages.printable("\n".join(filter(None, details))))
