import shlex
from typing import Any

import click

from aicrun import messages
from aicrun.cli import flags
from aicrun.containers.images.flags import InImage


@click.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
    epilog="""\b
Examples:
  aicrun exec -- docker run --rm --device /dev/kfd --device /dev/dri IMAGE rocminfo
  aicrun exec --gpus 1 --timeout 30m -- make test""",
)
@click.option("--gpus", metavar="N", type=click.IntRange(0), help="Use only this many. Default: all.")
@click.option("--keep-job", is_flag=True, help="Do not cancel the job when interrupted.")
@click.option(
    "--keep-containers", "keeps", is_flag=True, help="What CMD starts lasts until the job, CI job or login ends."
)
@click.option("--dry-run", is_flag=True, help="Print what would run.")
@click.option("--queue-timeout", metavar="S", help="On a plain host: give up waiting for GPUs, with exit 124.")
@flags.imaging
@click.option("--env", multiple=True, metavar="NAME", help="With --in-image: take this variable along. Repeatable.")
@flags.wrapper
@click.argument("cmd", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
def command(cmd: tuple[str, ...], gpus: int | None, dry_run: bool, repo: str, ref: str, **rest: Any) -> int:
    """Run CMD on the GPUs that this job owns.

    The containers that it starts see only those, and go when it ends.
    """
    repo, work = flags.repository(repo, ref), {name: rest.pop(name) for name in ("keep_job", "keeps", "stage")}
    work["image"] = image = _image(rest)
    if dry_run:
        from aicrun.node.preview import Preview

        preview = Preview.of_flags(rest, gpus, cmd)
        changes = preview.variables()
        unset = [word for name, value in changes.items() if value is None for word in ("-u", name)]
        assigned = [f"{name}={value}" for name, value in changes.items() if value is not None]
        line = shlex.join(["env", *unset, *assigned, *preview.command(cmd, image)])
        if (masking := preview.owner.context.masking).values:
            messages.note(f"masks: {', '.join(masking.values)}, since {masking.reason}.")
        click.echo(line.encode(errors="surrogateescape"))
        return 0
    from aicrun.cli import direct

    return direct.execute(cmd, rest, gpus=gpus, repo=repo, ref=ref, **work)


def _image(given: dict[str, Any]) -> InImage | None:
    image, names = flags.image(given), given.pop("env")
    if image and names:
        from aicrun.client import forwarding

        return image._replace(forwarded=tuple(forwarding.values(names)))
    if names:
        raise click.UsageError("--env goes with --in-image. Without that, the command has every variable.")
    return image
