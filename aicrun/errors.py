"""The errors that a user may see, and the exit codes that aicrun adds to the command's own."""

import contextlib
from collections.abc import Iterator

INFRASTRUCTURE = 75
TIME_LIMIT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class AicrunError(Exception):
    """An error for the user. The first argument says what happened, and each further one is evidence or advice."""

    exit_code = REFUSED

    def __str__(self) -> str:
        return "\n".join(line for line in self.args if line)


class UsageError(AicrunError):
    """A flag, setting or file of the user's is wrong."""


class Refusal(AicrunError):
    """Going on could touch a GPU, job or container that is not provably ours."""


class Unreachable(AicrunError):
    """A scheduler, engine or host gave no answer. What it knows is unknown, not absent."""

    exit_code = INFRASTRUCTURE


class Clash(AicrunError):
    """Another job on this node has a port or a name that cannot be shared. Later, or elsewhere, it will be free."""

    exit_code = INFRASTRUCTURE


class BadRecord(AicrunError):
    """A control file is torn, malformed, or from a newer aicrun."""


class Damaged(BadRecord):
    """A control file is torn or malformed, as after a crash of its host. Whoever can do without it does."""


def describe(error: BaseException) -> str:
    """Return any exception in words for a user."""
    if isinstance(error, AicrunError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"internal error: {type(error).__name__}: {error}\nRun again with --debug for a traceback."


@contextlib.contextmanager
def collected(troubles: list[str]) -> Iterator[None]:
    """Add the block's failure to `troubles` and go on, so that one step of many does not stop the next."""
    try:
        yield
    except Exception as error:
        troubles.append(describe(error))
