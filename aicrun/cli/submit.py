from typing import Any

import click

from aicrun.cli import flags


class _SplitAtDashes(click.Command):
    """Before `--`, what aicrun does not know is sbatch's. After it, everything is the command's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        if not args[at + 1 :] and not ctx.resilient_parsing:
            raise click.UsageError("the command or batch script goes after `--`.", ctx)
        ctx.params["cmd"] = tuple(args[at + 1 :])
        return rest


@click.command(
    "submit",
    cls=_SplitAtDashes,
    context_settings={"ignore_unknown_options": True},
    epilog="""\b
Examples:
  aicrun submit --gpus 2 -p mi300 --time 30 -- ./test.sh
  aicrun submit --host head --gpus 1 --repo URL --ref "$GITHUB_SHA" -- make test
  aicrun submit -- job.sbatch""",
)
@flags.head_node
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS] -- CMD...")
def command(**given: Any) -> int:
    """Get a job, run CMD in it, and return its verdict.

    CMD runs under `exec`, and its log streams live. It may be a batch script, whose #SBATCH lines
    count. Any sbatch option passes through, such as --gpus N.
    """
    from aicrun.cli import submit_and_run

    return submit_and_run.start("submit", **given)
