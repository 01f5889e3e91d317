"""The commands that look at runs or end them: status, logs and cleanup."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from aicrun import messages, settings, text, trace
from aicrun.admin.status import RunStatus
from aicrun.ci import shells
from aicrun.cli import flags, printing
from aicrun.client import addresses
from aicrun.errors import AicrunError, UsageError, describe
from aicrun.records import files
from aicrun.records.store import check_key
from aicrun.remote import operations

_Report = dict[str, list[str]]  # cleanup's, as JSON


@click.command("status")
@click.argument("key", default="", metavar="[KEY]")
@click.option("--all", "everything", is_flag=True, help="Every run on record, not only the latest and unfinished.")
@flags.as_json
@flags.host
@flags.debug
def status_command(key: str, everything: bool, as_json: bool, **rest: Any) -> None:
    """List your runs: what is running, and what ended lately."""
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
        printing.show_table(headings, map(_status_row, runs), wrap="Command")
        if key:
            explanation = runs[0].verdict.explain() if runs[0].verdict else []
            kept = [f"files kept in {path}" for path in runs[0].kept]
            click.echo(messages.printable("\n".join(filter(None, [*explanation, *kept, *runs[0].left, runs[0].url]))))


def _status_row(run: RunStatus) -> tuple[object, ...]:
    state = f"{run.state}, leftovers" if run.left else run.state
    jobs = run.jobs if len(run.jobs) <= 3 else (*run.jobs[:3], "...")
    line = shlex.join(run.command).replace("\n", " ")
    if len(line) > 60:
        line = line[:57] + "..."
    code = run.verdict.code if run.verdict else None
    return run.key, state, code, ",".join(jobs), run.node, len(run.gpus), text.duration(round(run.age)), line


@click.command("logs", epilog="\b\nExample:\n  aicrun logs -f --exit-status --host head KEY")
@click.argument("key")
@click.option("-f", "--follow", is_flag=True, help="Stay until the run ends. Leaving does not cancel it.")
@click.option("--exit-status", is_flag=True, help="Exit with the run's verdict; with 1 if it has none yet.")
@click.option("--collect-to", metavar="DIR", help="Also fetch the files that the run has collected.")
@flags.host
@flags.debug
def logs_command(key: str, follow: bool, exit_status: bool, collect_to: str | None, **rest: Any) -> int:
    """Show a run's log, and its verdict."""
    from aicrun.client import following, viewer
    from aicrun.head.frames import Subscription

    request = Subscription(key, follow=follow, wants_files=bool(collect_to))
    chosen = addresses.chosen_for(key, rest)
    attachment, view = viewer.attach(request, chosen), viewer.Viewer(Path(collect_to or "."))
    following.keep_renewing(attachment.renew)  # or the agent would take this client for gone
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
def cleanup_command(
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
        parts = [_clean_run(run, rest, dry_run) for run in dict.fromkeys(runs)]
    elif orphans:
        age = text.parse_duration(older_than) if older_than else None
        parts = [_clean("orphans", settings.chosen(rest), dry_run, older_than=age)]
    else:
        parts = list(_of_ci_job(dry_run))
    report = {name: [line for part in parts for line in part.get(name, [])] for name in ("done", "left", "unchecked")}
    if as_json:
        printing.show_json(report)
    else:
        _show_report(report)
    return 1 if report["left"] else 0


def _clean(what: str, chosen: dict[str, Any], dry_run: bool, **target: Any) -> _Report:
    """Clean up one job or run. An error goes into the report, so that it does not spare the others."""
    try:
        report: _Report = operations.call("cleanup", chosen, dry_run=dry_run, **target)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        return {"left": [f"{what}: {describe(error)}"]}
    return report


def _clean_run(key: str, given: dict[str, Any], dry_run: bool) -> _Report:
    """Clean up one run, and what this machine keeps for it if it is an allocation."""
    from aicrun.client.sync import Mirror

    report = _clean(f"run {key}", addresses.chosen_for(key, given), dry_run, run=key)
    if not dry_run:
        shells.release(key)
        if not report["left"]:  # else it may live on, and take further steps
            Mirror(key).forget()
    return report


def _of_ci_job(dry_run: bool) -> Iterator[_Report]:
    """Clean up each run that this CI job has started, and yield the reports."""
    for entry in addresses.started_runs():
        report = _clean(f"run {entry.key}", entry.settings, dry_run, run=entry.key, token=entry.token)
        if not (dry_run or report["left"]):
            addresses.forget_started(entry.token)
        yield report


def _show_report(report: _Report) -> None:
    if not (report["done"] or report["left"]):
        click.echo("nothing to do")
    for line in report["done"]:
        click.echo(messages.printable(line))
    for line in report["unchecked"]:
        messages.note(line)
    if report["left"]:
        messages.error("not everything could be cleaned up.", *report["left"])
