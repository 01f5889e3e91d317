"""The first thing to run on a head node. It is sent as text: it must stand alone, and parse on an old Python 3."""

import binascii
import json
import os
import sys
import time

_SIGN_EVERY = 0.5


def send(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class SignsOfLife:
    """A sender of `idle` frames. They follow progress and not a clock, so a file server that hangs is still noticed."""

    def __init__(self) -> None:
        self.shown = time.monotonic()

    def show(self) -> None:
        if time.monotonic() - self.shown >= _SIGN_EVERY:
            self.shown = time.monotonic()
            send(b"idle 0\n")

    def find_spec(self, *_: object) -> None:
        """Show a sign of life. Python calls this before each import, and then asks its own finders."""
        self.show()


def import_from(path: str) -> bool:
    """Open the archive for imports, if it is there, is the user's own, and has the checksum that it begins with."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return False
            if int.from_bytes(file.read(4), "big") != binascii.crc32(file.read()):
                return False
            os.utime(file.fileno())  # in use, so cleanup leaves it
            sys.path.insert(0, "/proc/self/fd/" + str(os.dup(file.fileno())))
    except OSError:
        return False
    vars(sys)["aicrun_archive"] = path
    return True


def install(path: str, progress: SignsOfLife) -> None:
    """Receive aicrun's sources, and let them compile and store themselves."""
    import pathlib
    import tempfile

    with tempfile.TemporaryFile() as sent:
        sent.write(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
        sent.flush()
        known = set(sys.modules)
        sys.path.insert(0, "/proc/self/fd/" + str(sent.fileno()))
        from aicrun import fs, packing

        fs.publish_with_folder(pathlib.Path(path), packing.compiled(progress.show), 0o600)
        del sys.path[0]
        if not import_from(path):  # while this file is open, since Python remembers what was behind a descriptor
            raise OSError(path + " was not stored")
    for name in set(sys.modules) - known:
        if name.partition(".")[0] in ("aicrun", "google"):  # they are imported again, from the stored archive
            del sys.modules[name]


def main() -> None:
    """Find the copy of aicrun that the client names, have it sent if it is missing, and start its agent."""
    wanted = json.loads(sys.stdin.buffer.readline().decode())
    if list(sys.version_info) < [3, 10]:
        found = sys.executable + " is " + sys.version.split()[0]
        sys.exit("aicrun needs Python 3.10 or later, and " + found + ". The setting remote_python names another.")
    state = wanted["state"] or os.environ.get("AICRUN_STATE_DIR") or "~/.local/state/aicrun"
    name = ".".join([wanted["name"], sys.implementation.cache_tag, str(os.getuid()), "zip"])
    path = os.path.abspath(os.path.expanduser(os.path.join(state, "code", name)))
    send(wanted["marker"].encode())
    progress = SignsOfLife()
    sys.meta_path.insert(0, progress)
    if not import_from(path):
        send(b"ship 0\n")
        try:
            install(path, progress)
        except OSError as error:
            sys.exit("cannot write to the state directory: " + str(error))
    from aicrun.remote import agent

    sys.meta_path.remove(progress)
    agent.serve(is_shipped=True)


if __name__ == "__main__":
    main()
