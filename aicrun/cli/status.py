import shlex
from typing import Any

import click

from aicrun import messages, settings, text
from aicrun.admin.status import RunStatus
from aicrun.cli import flags, printing


@click.command("status")
@click.argument("key", default="", metavar="[KEY]")
@click.option("--all", "everything", is_flag=True, help="Every run on record, not only the latest and unfinished.")
@flags.as_json
@flags.host
@flags.debug
def command(key: str, everything: bool, as_json: bool, **rest: Any) -> None:
    """List your runs: what is running, and what ended lately."""
    from aicrun.client import addresses
    from aicrun.records import files
    from aicrun.remote import operations

    answer = operations.call(
        "status", addresses.chosen_for(key, rest) if key else settings.chosen(rest), key=key, everything=everything
    )
    runs = [files.decode(RunStatus, run) for run in answer]
    if as_json:
        printing.show_json({"runs": runs})
    elif not runs:
        messages.note("no runs on record")
    else:
        headings = ("Run", "State", "Exit", "Job", "Node", "GPUs", "Age", "Command")
        printing.show_table(headings, map(_row, runs), wrap="Command")
        if key:
            explanation = runs[0].verdict.explain() if runs[0].verdict else []
            kept = [f"worktree kept in {path}" for path in runs[0].kept]
            click.echo(messages.printable("\n".join(filter(None, [*explanation, *kept, *runs[0].left, runs[0].url]))))


def _row(run: RunStatus) -> tuple[object, ...]:
    state = f"{run.state}, leftovers" if run.left else run.state
    jobs = run.jobs if len(run.jobs) <= 3 else (*run.jobs[:3], "...")
    line = shlex.join(run.command).replace("\n", " ")
    if len(line) > 60:
        line = line[:57] + "..."
    code = run.verdict.code if run.verdict else None
    return run.key, state, code, ",".join(jobs), run.node, len(run.gpus), text.duration(round(run.age)), line
