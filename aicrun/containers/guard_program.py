"""The guard: it runs in a container, and once its exec is gone, removes all that carries a label.

Its input ends when exec does, and also when only the client that carries it dies. So it then looks for exec itself.

The host's own Python runs this text with nothing else in reach, so it keeps to what 3.6 has.
"""

import contextlib
import os
import socket
import sys
import time

QUIET_SECONDS = 1.5  # a client that died with the job may have left a create in flight
GIVE_UP_SECONDS = 120
RELIEF_SECONDS = 5  # where exec cannot be seen: if it lives, it has replaced this guard by then
DISMISS, SWEEP = b"d", b"s"
PROC = "/host-proc"
# Among a process's flags, and its pending signals. One that hangs in a file system may take long to go.
_EXITING, _KILLED = 4, 1 << 8


def request(method: str, path: str) -> bytes:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(30)
        link.connect("/engine.sock")
        link.sendall(f"{method} {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
        head, _, body = link.makefile("rb").read().partition(b"\r\n\r\n")
    if method == "GET" and b" 200 " not in head.partition(b"\r\n")[0]:
        raise OSError(body.decode(errors="replace"))
    return body


def sweep(label: str) -> bool:
    """Whether anything was there."""
    import json  # not before it is ready: exec waits for that

    query = "?all=1&filters=" + "".join(f"%{byte:02X}" for byte in json.dumps({"label": [label]}).encode())
    containers = [found["Id"] for found in json.loads(request("GET", "/containers/json" + query))]
    for container in containers:  # all first: killing frees the GPUs, and removing is slow
        request("POST", f"/containers/{container}/kill")
    for container in containers:
        request("DELETE", f"/containers/{container}?force=1&v=1")
    others = ["/networks/" + found["Id"] for found in json.loads(request("GET", "/networks" + query))]
    others += ["/volumes/" + found["Name"] for found in json.loads(request("GET", "/volumes" + query))["Volumes"] or ()]
    for path in others:
        request("DELETE", path)
    return bool(containers or others)


def start_time(pid: str) -> str:
    """Empty unless the process lives."""
    try:
        with open(f"{PROC}/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return "" if int(fields[6]) & _EXITING or int(fields[28]) & _KILLED else fields[19].decode()
    except (OSError, IndexError):
        return ""


def locate(pid: str, started: str) -> str:
    """A process of a job's own PID namespace has another number here. Empty if it cannot be seen."""
    if start_time(pid) == started:
        return pid
    for other in os.listdir(PROC):
        if other.isdigit() and start_time(other) == started:
            with contextlib.suppress(OSError), open(f"{PROC}/{other}/status", "rb") as file:
                if any(line.startswith(b"NSpid:") and line.split()[-1] == pid.encode() for line in file):
                    return other
    return ""


def main(label: str, *keepers: str) -> None:
    """Each keeper is PID/START_TIME."""
    request("GET", "/_ping")
    located = [(locate(pid, started), started) for pid, _, started in (keeper.partition("/") for keeper in keepers)]
    seen_here = [(pid, started) for pid, started in located if pid]
    print("ready", flush=True)
    order = sys.stdin.buffer.read(1)
    if order == DISMISS:  # exec has finished the work itself
        return
    if order != SWEEP:
        if keepers and not seen_here:
            time.sleep(RELIEF_SECONDS)
        while any(start_time(pid) == started for pid, started in seen_here):
            time.sleep(0.02)
    began = seen = time.monotonic()
    while time.monotonic() - seen < QUIET_SECONDS and time.monotonic() - began < GIVE_UP_SECONDS:
        try:
            busy = sweep(label)
        except (OSError, ValueError):
            busy = True
        if busy:
            seen = time.monotonic()
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
