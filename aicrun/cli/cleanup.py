from typing import Any

import click

from aicrun import messages, settings, text
from aicrun.cli import flags, printing
from aicrun.client import addresses
from aicrun.errors import AicrunError, UsageError


@click.command(
    "cleanup",
    epilog="""\b
Examples:
  aicrun cleanup --job 812
  aicrun cleanup --orphans --older-than 14d --dry-run""",
)
@click.option("--job", metavar="N", help="Cancel this job of yours, and remove what it left.")
@click.option("--run", metavar="KEY", help="End this run.")
@click.option("--orphans", is_flag=True, help="End runs whose keeper is proven dead, and age out old files.")
@click.option("--ci-job", is_flag=True, help="End the runs that this GitHub job started: for a post step or hook.")
@click.option("--older-than", metavar="AGE", help="With --orphans: how long records and artifacts stay. Default: 30d.")
@click.option("--dry-run", is_flag=True, help="Only list it.")
@flags.as_json
@flags.host
@flags.scheduling
def command(
    job: str | None,
    run: str | None,
    orphans: bool,
    ci_job: bool,
    older_than: str | None,
    dry_run: bool,
    as_json: bool,
    **rest: Any,
) -> int:
    """End what was left behind. Running it twice is fine."""
    from aicrun.remote import operations

    if [job is not None, run is not None, orphans, ci_job].count(True) != 1:
        raise UsageError("give exactly one of --job, --run, --orphans and --ci-job.")
    if job is not None and not (text.is_number(job) and 0 < int(job) < 10**10):
        raise UsageError(f"--job takes a job id, in digits only; not {job!r}.")
    if run == "":
        raise UsageError("--run takes a run's key. `aicrun status` lists them.")
    if older_than is not None and not orphans:
        raise UsageError("--older-than goes with --orphans.")

    if ci_job:
        report = _of_ci_job(dry_run)
    else:
        job_id, age = str(int(job)) if job else "", text.parse_duration(older_than or "30d")
        chosen = addresses.chosen_for(run, rest) if run else settings.chosen(rest)
        report = operations.call("cleanup", chosen, dry_run=dry_run, job=job_id, run=run or "", older_than=age)
    if as_json:
        printing.show_json(report)
    else:
        _show(report)
    return 1 if report["left"] else 0


def _of_ci_job(dry_run: bool) -> dict[str, list[str]]:
    """Each run may be on another host, and one that cannot be reached must not save the others."""
    from aicrun.ci import ledger
    from aicrun.remote import operations

    report: dict[str, list[str]] = {"done": [], "left": [], "unchecked": []}
    for entry in ledger.entries():
        try:
            part = operations.call("cleanup", entry.settings, dry_run=dry_run, run=entry.key, token=entry.token)
        except AicrunError as error:
            part = {"left": [f"run {entry.key}: {error}"]}
        report = {name: lines + part.get(name, []) for name, lines in report.items()}
        if not (dry_run or part["left"]):
            ledger.strike(entry.token)
    return report


def _show(report: dict[str, list[str]]) -> None:
    if not (report["done"] or report["left"]):
        click.echo("nothing to do")
    for line in report["done"]:
        click.echo(messages.printable(line))
    for line in report["unchecked"]:
        messages.note(line)
    if report["left"]:
        messages.error("not everything could be cleaned up.", *report["left"])
