"""Up to Slurm 24.05, `scontrol -d show job` crashes where PrivateData=nodes denies it the node table."""

import contextlib
import resource
import signal
from collections.abc import Iterator

from aicrun.errors import Unreachable
from aicrun.programs import Reply


class Crashed(Unreachable):
    """The controller may well answer a plainer question."""


def check(reply: Reply) -> None:
    if reply.code in (-signal.SIGSEGV, 128 + signal.SIGSEGV):  # the second comes through a site's wrapper
        raise Crashed("scontrol crashed.")


@contextlib.contextmanager
def no_core_file() -> Iterator[None]:
    """It would land in the user's working directory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, (soft, hard))
