from collections.abc import Iterator
from typing import Any

import click

from aicrun import messages, settings, text, trace
from aicrun.cli import flags, printing
from aicrun.client import addresses
from aicrun.errors import AicrunError, UsageError, describe
from aicrun.records.store import check_key

_Report = dict[str, list[str]]


@click.command(
    "cleanup",
    epilog="""\b
Examples:
  aicrun cleanup --job 812
  aicrun cleanup --orphans --older-than 14d --dry-run""",
)
@click.option("--job", "jobs", multiple=True, metavar="N", help="Cancel this job, and remove what it left. Repeatable.")
@click.option("--run", "runs", multiple=True, metavar="KEY", help="End this run. Repeatable.")
@click.option("--orphans", is_flag=True, help="End runs whose keeper is proven dead, and age out old files.")
@click.option("--ci-job", is_flag=True, help="End the runs that this GitHub job started: for a post step or hook.")
@click.option(
    "--older-than", metavar="AGE", help="With --orphans: the age at which records, artifacts and kept worktrees go."
)
@click.option("--dry-run", is_flag=True, help="Only list it.")
@flags.as_json
@flags.host
@flags.scheduling
def command(
    jobs: tuple[str, ...],
    runs: tuple[str, ...],
    orphans: bool,
    ci_job: bool,
    older_than: str | None,
    dry_run: bool,
    as_json: bool,
    **rest: Any,
) -> int:
    """End what was left behind. Running it twice is fine."""
    if [bool(jobs), bool(runs), orphans, ci_job].count(True) != 1:
        raise UsageError("give exactly one of --job, --run, --orphans and --ci-job. The first two can be repeated.")
    for job in jobs:
        if not (text.is_number(job) and 0 < int(job) < 10**10):
            raise UsageError(f"--job takes a job id, in digits only; not {job!r}.")
    for run in runs:
        check_key(run)
    if older_than is not None and not orphans:
        raise UsageError("--older-than goes with --orphans.")

    if jobs:
        parts = [_clean(f"job {job}", settings.chosen(rest), dry_run, job=str(int(job))) for job in dict.fromkeys(jobs)]
    elif runs:
        parts = [_clean(f"run {run}", addresses.chosen_for(run, rest), dry_run, run=run) for run in dict.fromkeys(runs)]
    elif orphans:
        age = text.parse_duration(older_than) if older_than else None
        parts = [_clean("orphans", settings.chosen(rest), dry_run, older_than=age)]
    else:
        parts = list(_of_ci_job(dry_run))
    report = {name: [line for part in parts for line in part.get(name, [])] for name in ("done", "left", "unchecked")}
    if as_json:
        printing.show_json(report)
    else:
        _show(report)
    return 1 if report["left"] else 0


def _clean(what: str, chosen: dict[str, Any], dry_run: bool, **target: Any) -> _Report:
    """Clean up one job or run. An error goes into the report, so that it does not spare the others."""
    from aicrun.remote import operations

    try:
        report: _Report = operations.call("cleanup", chosen, dry_run=dry_run, **target)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        return {"left": [f"{what}: {describe(error)}"]}
    return report


def _of_ci_job(dry_run: bool) -> Iterator[_Report]:
    from aicrun.client import addresses

    for entry in addresses.started_runs():
        report = _clean(f"run {entry.key}", entry.settings, dry_run, run=entry.key, token=entry.token)
        if not (dry_run or report["left"]):
            addresses.forget_started(entry.token)
        yield report


def _show(report: _Report) -> None:
    if not (report["done"] or report["left"]):
        click.echo("nothing to do")
    for line in report["done"]:
        click.echo(messages.printable(line))
    for line in report["unchecked"]:
        messages.note(line)
    if report["left"]:
        messages.error("not everything could be cleaned up.", *report["left"])
