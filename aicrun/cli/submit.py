from typing import Any

import click

from aicrun.cli import flags


@click.command(
    "submit",
    cls=flags.SplitAtDashes,
    context_settings={"ignore_unknown_options": True},
    epilog="""\b
Examples:
  aicrun submit --gpus 2 -p mi300 --time 30 -- ./test.sh
  aicrun submit --host head --gpus 1 --repo URL --ref "$GITHUB_SHA" -- make test
  aicrun submit -N2 --gpus-per-node 8 --per-node --in-image rocm/pytorch -- torchrun train.py
  aicrun submit -- job.sbatch""",
)
@click.option("--ci-context", is_flag=True, help="Give CMD this CI step's variables and files, as `step` does.")
@click.option("--keep-on-failure", metavar="S", help="If CMD fails, keep its job this long for `aicrun shell`.")
@click.option("--per-node", is_flag=True, help="Run CMD once on each node, all or none, as torchrun needs.")
@flags.job_failures
@flags.imaging
@flags.head_node
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS] -- CMD...")
def command(**given: Any) -> int:
    """Get a job, run CMD in it, and return its verdict.

    CMD runs under `exec`, and its log streams live. It may be a batch script, whose #SBATCH lines
    count. Any sbatch option passes through, such as --gpus N.
    """
    if not given["cmd"]:
        raise click.UsageError("the command or batch script goes after `--`.")
    return flags.start_run("submit", **given)
