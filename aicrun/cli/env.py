import shlex
from typing import Any

import click

from aicrun.cli import flags, printing


@click.command("env", epilog='\b\nExample:\n  exports=$(aicrun env) && eval "$exports"')
@flags.as_json
@flags.scheduling
def command(as_json: bool, **rest: Any) -> None:
    """Print this job's GPU variables, as shell exports."""
    from aicrun.node.preview import Preview

    preview = Preview.of_flags(rest).owned()
    if as_json:
        printing.show_json(preview.variables())
        return
    for name, value in preview.exports().items():
        click.echo(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
