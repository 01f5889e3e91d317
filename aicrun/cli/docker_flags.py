from typing import Any

import click

from aicrun.cli import flags, printing


@click.command("docker-flags", epilog="\b\nExample:\n  flags=$(aicrun docker-flags) && docker run $flags IMAGE")
@flags.as_json
@flags.scheduling
def command(as_json: bool, **rest: Any) -> None:
    """Print the `docker run` flags for this job's GPUs.

    For what exec cannot wrap. The labels let `cleanup` find the container, but no guard watches it.
    """
    from aicrun.node.preview import Preview

    words = Preview.of_flags(rest).owned().docker_flags()
    if as_json:
        printing.show_json(words)
    else:
        click.echo(" ".join(words))
