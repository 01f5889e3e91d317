from typing import Any

import click

from aicrun.cli import flags


@click.command(
    "alloc",
    cls=flags.SplitAtDashes,
    context_settings={"ignore_unknown_options": True},
    epilog="""\b
Example:
  AICRUN_IN=$(aicrun alloc --host head --gpus 2 --time 60 --send .) && export AICRUN_IN
  aicrun step -- make test
  aicrun cleanup --run $AICRUN_IN""",
)
@click.option("--idle-timeout", metavar="S", help="End it after this long with no step. Default: 30m.")
@flags.job_failures
@flags.imaging
@flags.head_node
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS]")
def command(**given: Any) -> int:
    """Get a job for steps to share, and print its key.

    It returns once the job runs and its GPUs have passed their check. Any sbatch option passes
    through, such as --gpus N.
    """
    if given["cmd"]:
        raise click.UsageError("alloc takes no command. `aicrun step` runs one in the allocation.")
    return flags.start_run("alloc", **given)
