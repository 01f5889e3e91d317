"""The first thing to run on a head node. It is sent as text: it must stand alone, and parse on an old Python 3."""

import json
import os
import sys


def send(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def unpack(folder: str) -> None:
    import io
    import shutil
    import tempfile
    import zipfile

    size = int(sys.stdin.buffer.readline())
    archive = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(size)))
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    draft = tempfile.mkdtemp(prefix=".", dir=os.path.dirname(folder))
    try:
        archive.extractall(draft)
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft)
        if not os.path.isdir(folder):  # else another runner was quicker
            raise


def main() -> None:
    wanted = json.loads(sys.stdin.buffer.readline().decode())
    host = os.uname()
    if list(sys.version_info) < [3, 10]:
        found = sys.executable + " is " + sys.version.split()[0]
        sys.exit("aicrun needs Python 3.10 or later, and " + found + ". The setting remote_python names another.")
    state = wanted["state"] or os.environ.get("AICRUN_STATE_DIR") or "~/.local/state/aicrun"
    folder = os.path.abspath(os.path.expanduser(os.path.join(state, "lib", wanted["name"])))
    send(wanted["marker"].encode())
    if not os.path.isdir(folder):
        if host.machine != wanted["machine"]:
            sys.exit(
                "this host is " + host.machine + ", unlike the caller. Install aicrun here, and set remote_command."
            )
        send(b"ship 0\n")
        try:
            unpack(folder)
        except OSError as error:
            sys.exit("cannot write to the state directory: " + str(error))
    sys.path.insert(0, folder)
    from aicrun.remote import agent

    agent.serve(marked=True)


if __name__ == "__main__":
    main()
