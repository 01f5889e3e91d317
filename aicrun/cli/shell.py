from typing import Any

import click

from aicrun.cli import flags


@click.command(
    "shell",
    cls=flags.SplitAtDashes,
    epilog="""\b
Examples:
  aicrun shell --host head KEY
  aicrun shell KEY --container server""",
)
@flags.once("--container", metavar="NAME", default="", help="Enter this container of the run.")
@flags.host
@flags.debug
@click.argument("key", metavar="KEY [-- CMD...]")
def command(**given: Any) -> int:
    """Open a terminal in a live run, in its worktree and with its GPUs."""
    from aicrun.client import steps

    return steps.shell(**given)
