from typing import Any

import click

from aicrun.cli import flags


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  aicrun run -- make test
  aicrun run --host head --repo URL --ref main --collect 'reports/*.xml' -- ./ci.sh""",
)
@flags.job_failures
@flags.head_node
@click.argument("cmd", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
def command(**given: Any) -> int:
    """Run CMD on the head node, and own the jobs that it submits.

    Every sbatch, srun and salloc inside is recorded and fenced. If CMD succeeds, its jobs are
    waited for, and one that has failed fails the run.
    """
    return flags.start_run("run", **given)
