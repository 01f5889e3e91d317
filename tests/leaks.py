"""Looking for a secret in a state directory, in a way that cannot pass by having looked at nothing."""

import os


def files_holding(secret, state):
    """Return the paths of those files. It raises where a file or folder cannot be read, or there is no record."""
    assert list(state.glob("runs/*/run.json")), f"{state} holds no record"
    found = []
    for folder, _, names in os.walk(state, onerror=_raise_unless_gone):
        for path in (state / folder / name for name in names):
            try:
                found += [path] if path.is_file() and secret.encode() in path.read_bytes() else []
            except OSError as error:
                _raise_unless_gone(error)
    return found


def _raise_unless_gone(error):
    """A live run removes files meanwhile."""
    if not isinstance(error, FileNotFoundError):
        raise error
