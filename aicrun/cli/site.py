"""The commands that report on the cluster: doctor and nodes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from aicrun import messages, settings, text
from aicrun.cli import flags, printing
from aicrun.errors import AicrunError, UsageError, collected
from aicrun.health.history import NodeSummary
from aicrun.records import files
from aicrun.remote import operations


@click.command("doctor", epilog="\b\nExample:\n  aicrun doctor --host head -- -p mi300 --gpus 1")
@click.option("--no-job", is_flag=True, help="Run no test command. The compute nodes then go unchecked.")
@flags.once("--snapshot", metavar="FILE", help="Save the node's facts, without secrets, for `gpus --snapshot`.")
@flags.as_json
@flags.host
@flags.scheduling
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[-- SBATCH OPTIONS]")
def doctor_command(no_job: bool, snapshot: str | None, as_json: bool, options: tuple[str, ...], **rest: Any) -> int:
    """Check the set-up, and say how to mend what is wrong.

    On a head node this sends a small test job with one GPU, or with the sbatch options given.
    """
    from aicrun.admin.doctor import Check, Report

    chosen = settings.chosen(rest)
    checks = [Check("ssh", "ok", f"reached {chosen['host']}")] if chosen.get("host") else []
    found = Report(())
    try:
        found = files.decode(Report, operations.call("doctor", chosen, options=list(options), job=not no_job))
    except AicrunError as error:
        if not checks:
            raise
        checks = [Check("ssh", "failed", str(error), f"`ssh {chosen['host']} python3 -V` must work without a prompt.")]
    checks += found.checks
    if snapshot and found.snapshot:
        files.write(Path(snapshot), found.snapshot)
    elif snapshot:
        checks.append(Check("snapshot", "failed", "no compute node was examined", "Run this inside a job."))

    if as_json:
        printing.show_json({"checks": checks})
    else:
        for check in checks:
            _show_check(*check)
    return 1 if any(check.result == "failed" for check in checks) else 0


def _show_check(name: str, result: str, detail: str, fix: str) -> None:
    details = f"{detail}\nfix: {fix}" if fix else detail
    label = click.style(f"{result:8}", fg={"ok": "green", "warning": "yellow"}.get(result, "red"))
    click.echo(f"{label}{name}: " + messages.printable(details).replace("\n", "\n" + " " * 10))


@click.command("nodes")
@click.option(
    "--clear", multiple=True, metavar="NODE", help="Stop avoiding this node, and reset its streak. Repeatable."
)
@flags.once("--report", metavar="NODE", help="Print a ticket for the node's administrators.")
@click.option("--gpus", "every_gpu", is_flag=True, help="List every GPU, not only those with a failure.")
@click.option("--prometheus", is_flag=True, help="Print Prometheus text.")
@flags.as_json
@flags.host
@flags.debug
def nodes_command(
    clear: tuple[str, ...], report: str | None, every_gpu: bool, prometheus: bool, as_json: bool, **rest: Any
) -> None:
    """Show what each node has done, and which are being avoided."""

    if [bool(clear), report is not None, prometheus, as_json].count(True) > 1:
        raise UsageError("give only one of --clear, --report, --prometheus and --json.")
    if clear:
        _clear(clear, settings.chosen(rest))
        return
    nodes = [files.decode(NodeSummary, node) for node in operations.call("nodes", settings.chosen(rest))]
    if as_json:
        printing.show_json({"nodes": nodes})
    elif prometheus:
        click.echo("\n".join(_metrics(nodes)))
    elif report is not None:
        node = next((node for node in nodes if node.node == report), None)
        if node is None:
            raise AicrunError(f"there is no history of a node {report}. `aicrun nodes` lists them.")
        click.echo(messages.printable("\n".join(_ticket(node))))
    elif nodes:
        headings = ("Node", "Runs", "Failed", "Node's fault", "Streak", "Avoided", "Causes")
        printing.show_table(headings, _node_rows(nodes, every_gpu), wrap="Causes")
    else:
        messages.note("no node has a history yet")


def _clear(nodes: tuple[str, ...], chosen: dict[str, Any]) -> None:

    troubles: list[str] = []
    for node in nodes:
        with collected(troubles):
            was_avoided = operations.call("clear", chosen, node=node)
            click.echo(f"{node} is no longer avoided" if was_avoided else f"{node} was not being avoided")
    if troubles:
        raise AicrunError(*troubles)


def _node_rows(nodes: list[NodeSummary], every_gpu: bool) -> Iterator[tuple[object, ...]]:
    def causes(counts: dict[str, int]) -> str:
        return ", ".join(f"{cause} x{count}" for cause, count in counts.items())

    for node in nodes:
        avoided = node.incident and f"for {text.duration(node.avoided_for)}"
        yield node.node, node.runs, node.failures, node.node_failures, node.streak, avoided, causes(node.causes)
        for gpu in (gpu for gpu in node.gpus if every_gpu or gpu.causes):
            yield f"  {gpu.device.rpartition('/')[2]}", gpu.runs, gpu.failures, " ", gpu.streak, " ", causes(gpu.causes)


def _metrics(nodes: list[NodeSummary]) -> Iterator[str]:
    """Yield the lines of Prometheus text. All are gauges: they cover each node's latest outcomes, and so can fall."""
    gpus = [({"node": node.node, "device": gpu.device}, gpu) for node in nodes for gpu in node.gpus]
    own = [({"node": node.node}, node) for node in nodes]
    series: dict[str, list[tuple[dict[str, str], int]]] = {
        "node_runs": [(labels, node.runs) for labels, node in own],
        "node_failures": [(labels, node.failures) for labels, node in own],
        "node_streak": [(labels, node.streak) for labels, node in own],
        "node_avoided": [(labels, int(bool(node.incident))) for labels, node in own],
        "node_causes": [({**labels, "cause": c}, n) for labels, node in own for c, n in node.causes.items()],
        "gpu_runs": [(labels, gpu.runs) for labels, gpu in gpus],
        "gpu_failures": [(labels, gpu.failures) for labels, gpu in gpus],
        "gpu_streak": [(labels, gpu.streak) for labels, gpu in gpus],
    }
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    for name, samples in series.items():
        yield f"# TYPE aicrun_{name} gauge"
        for labels, value in samples:
            pairs = ",".join(f'{key}="{label.translate(escapes)}"' for key, label in labels.items())
            yield f"aicrun_{name}{{{pairs}}} {value}"


def _ticket(node: NodeSummary) -> Iterator[str]:
    """Yield the lines of a ticket for the node's administrators."""
    outcomes = node.recent or (node.incident.outcomes if node.incident else ())
    latest = outcomes[0].finding.summary if outcomes and outcomes[0].finding else "no fault is on record."
    yield f"Subject: GPU node {node.node}: {node.incident.reason if node.incident else latest}\n"
    yield f"Of its last {text.count(node.runs, 'run')}, {node.failures} failed; {node.node_failures} point at the node."
    for outcome in outcomes:
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(outcome.time))
        yield f"\n{when}, job {outcome.job or 'none'} of {outcome.user}, GPUs {' '.join(outcome.gpus) or 'none'}"
        if outcome.finding:
            yield from (f"  {line}" for line in (outcome.finding.summary, outcome.finding.evidence) if line)
    if outcomes:
        yield f"\nPlease check {node.node}, and drain it if need be."
    if node.incident:
        yield f"Our jobs avoid it for another {text.duration(node.avoided_for)}; other users' jobs still land on it."
