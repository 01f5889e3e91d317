"""The first thing to run on a head node. It is sent as text: it must stand alone, and parse on an old Python 3."""

import json
import os
import sys
import time

COMPLETE = ".complete"
_WRITERS = 8  # each call to a file server is a round trip, and these overlap
_SIGN_EVERY = 0.5


def send(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class SignsOfLife:
    """Signs of life. They follow work that was done and not a clock, so a file server that hangs is still noticed."""

    def __init__(self) -> None:
        self.shown = time.monotonic()

    def show(self) -> None:
        if time.monotonic() - self.shown >= _SIGN_EVERY:
            self.shown = time.monotonic()
            send(b"idle 0\n")

    def find_spec(self, *_: object) -> None:
        """Python calls this before each import, and then asks its own finders."""
        self.show()


def is_complete(folder: str) -> bool:
    """A purge takes the oldest files first, and the mark is the youngest."""
    return all(os.path.exists(os.path.join(folder, name)) for name in (COMPLETE, "aicrun/__init__.py"))


def install(contents: "dict[str, bytes]", folder: str, progress: "SignsOfLife | None" = None) -> None:
    """Write in place, and the mark last. There is no draft to leave behind: the next call completes a partial copy.

    The folder is named after its content and no file is truncated, so callers that overlap write the same bytes.
    """
    from concurrent.futures import ThreadPoolExecutor

    def write(name: str) -> None:
        with open(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(contents[name])

    os.makedirs(folder, mode=0o700, exist_ok=True)
    for below in sorted({os.path.dirname(name) for name in contents}):
        os.makedirs(os.path.join(folder, below), exist_ok=True)
        if progress:
            progress.show()
    with ThreadPoolExecutor(_WRITERS) as writers:
        for _ in writers.map(write, contents):
            if progress:
                progress.show()
    open(os.path.join(folder, COMPLETE), "a").close()


def share(folder: str, state: str) -> None:
    """The head node's own settings may name another state directory, and only that one is sure to reach the nodes."""
    target = os.path.join(state, "lib", os.path.basename(folder))
    if target == folder:
        return
    if not is_complete(target):
        contents = {}
        for top, below, names in os.walk(folder):
            below[:] = [name for name in below if name != "__pycache__"]
            for path in (os.path.join(top, name) for name in names if name != COMPLETE):
                with open(path, "rb") as file:
                    contents[os.path.relpath(path, folder)] = file.read()
        install(contents, target)
    os.utime(target)
    sys.path.insert(1, target)


def receive() -> "dict[str, bytes]":
    import io
    import zipfile

    size = int(sys.stdin.buffer.readline())
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(size)))
    return {name: archive.read(name) for name in archive.namelist()}


def main() -> None:
    wanted = json.loads(sys.stdin.buffer.readline().decode())
    if list(sys.version_info) < [3, 10]:
        found = sys.executable + " is " + sys.version.split()[0]
        sys.exit("aicrun needs Python 3.10 or later, and " + found + ". The setting remote_python names another.")
    state = wanted["state"] or os.environ.get("AICRUN_STATE_DIR") or "~/.local/state/aicrun"
    folder = os.path.abspath(os.path.expanduser(os.path.join(state, "lib", wanted["name"])))
    send(wanted["marker"].encode())
    progress = SignsOfLife()
    sys.meta_path.insert(0, progress)
    if not is_complete(folder):
        send(b"ship 0\n")
        try:
            install(receive(), folder, progress)
        except OSError as error:
            sys.exit("cannot write to the state directory: " + str(error))
    os.utime(folder)  # in use, so cleanup leaves it
    sys.path.insert(0, folder)
    from aicrun.remote import agent

    sys.meta_path.remove(progress)
    agent.serve(share=lambda state_dir: share(folder, state_dir))


if __name__ == "__main__":
    main()
