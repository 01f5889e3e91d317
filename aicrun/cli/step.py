from typing import Any

import click

from aicrun.cli import flags


@click.command(
    "step",
    cls=flags.SplitAtDashes,
    epilog="""\b
Examples:
  aicrun step --in KEY -- docker exec server pytest
  defaults: {run: {shell: "aicrun step {0}"}}        (in a GitHub workflow)""",
)
@flags.once("--in", "key", metavar="KEY", help="The allocation. Default: $AICRUN_IN.")
@flags.timing
@flags.forwarding
@flags.host
@flags.debug
@click.argument("file", required=False, metavar="FILE | -- CMD...")
def command(**given: Any) -> int:
    """Run CMD, or the bash script FILE, in an allocation.

    Steps share the node, GPUs, worktree and containers, and may overlap. In CI a step gets that
    step's variables and files.
    """
    if bool(given["file"]) == bool(given["cmd"]):
        raise click.UsageError("give either a FILE, or a command after `--`.")
    from aicrun.cli import direct

    return direct.step(**given)
