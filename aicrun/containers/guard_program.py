"""The guard: it runs in a container, and once its exec is gone, removes all that carries a label.

    LABEL SOCKET [SENDER...]    wait for the exec that holds this socket
    LABEL                       wait for the end of a job, as the orders on stdin say

Its input ends when exec does, and also when only the client that carries it dies. So it then looks for exec itself.
It cannot see the host's processes, but the kernel lists their Unix sockets, which close however they end.

The host's own Python runs this text with only the modules that helpers.py names, so it keeps to what 3.6 has.
"""

import contextlib
import os
import socket
import sys
import time

TYPE_CHECKING = False  # typing takes longer to import than all the rest
if TYPE_CHECKING:
    from typing import Any

QUIET_SECONDS = 1.5  # a client that died with the job may have left a create in flight
GIVE_UP_SECONDS = 120
AT_ONCE = 100  # requests, well within the usual limits on open files and waiting connections
RELIEF_SECONDS = 5  # where exec cannot be seen: if it lives, it has replaced this guard by then
FIRST_ASK, SLOWEST_ASK = 0.5, 5
HOLDING = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")
DISMISS, SWEEP = b"d", b"s"
SOCKETS = "/host-sockets" if os.path.exists("/host-sockets") else "/proc/net/unix"
PINS, PIN_PREFIX = "aicrun.pins=", "localhost/aicrun-pins/"


def send(link: socket.socket, method: str, path: str) -> None:
    link.settimeout(30)
    link.connect("/engine.sock")
    link.sendall(f"{method} {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())


def request_all(method: str, paths: "list[str]") -> None:
    """Send all requests before awaiting any answer, since the engine answers a kill only once the container is dead."""
    for first in range(0, len(paths), AT_ONCE):
        with contextlib.ExitStack() as opened:
            links = {path: opened.enter_context(socket.socket(socket.AF_UNIX)) for path in paths[first:][:AT_ONCE]}
            for path, link in links.items():
                send(link, method, path)
            for link in links.values():
                link.recv(1)


def request(method: str, path: str) -> bytes:
    with socket.socket(socket.AF_UNIX) as link:
        send(link, method, path)
        head, _, body = link.makefile("rb").read().partition(b"\r\n\r\n")
    if method == "GET" and b" 200 " not in head.partition(b"\r\n")[0]:
        raise OSError(body.decode(errors="replace"))
    return body


def listed(path: str, **filters: "list[str]") -> "Any":
    import json  # not before it is ready: exec waits for that

    query = "".join(f"%{byte:02X}" for byte in json.dumps(filters).encode())
    return json.loads(request("GET", f"{path}?all=1&filters={query}"))


def find(label: str) -> "tuple[list[str], list[str]]":
    """Return the ids of the containers with this label, and the paths of such networks and volumes."""
    containers = [found["Id"] for found in listed("/containers/json", label=[label])]
    others = ["/networks/" + found["Id"] for found in listed("/networks", label=[label])]
    others += ["/volumes/" + found["Name"] for found in listed("/volumes", label=[label])["Volumes"] or ()]
    return containers, others


def remove_unstarted_helpers(senders: "tuple[str, ...]") -> None:
    """Remove the helpers that these processes have created and not started. The others go by themselves."""
    for sender in senders:
        for found in listed("/containers/json", label=[f"aicrun.errand={sender}"], status=["created"]):
            request("DELETE", f"/containers/{found['Id']}?v=1")


def remove_pins(label: str) -> bool:
    """Move a job's pins to its empty image and delete that, so no other image goes. Return whether it was there."""
    empty = [found["Id"] for found in listed("/images/json", label=[label])]
    for image in listed("/images/json") if empty else ():
        for name in image["RepoTags"] or ():
            if name.startswith(f"{PIN_PREFIX}{label[len(PINS) :]}/"):
                request("POST", "/images/{}/tag?repo={}&tag={}".format(empty[0], *name.rsplit(":", 1)))
    for image in empty:
        request("DELETE", f"/images/{image}?force=1")
    return bool(empty)


def sweep(label: str) -> bool:
    """Remove all that has the label, and return whether there was anything."""
    if label.startswith(PINS):
        return remove_pins(label)
    containers, others = find(label)
    request_all("POST", [f"/containers/{one}/kill" for one in containers])  # that frees the GPUs, and removing is slow
    request_all("DELETE", [f"/containers/{one}?force=1&v=1" for one in containers])
    for path in others:
        request("DELETE", path)
    return bool(containers or others)


def sockets(pattern: str) -> "set[bytes]":
    """Return the inodes of the host's sockets that have such a name."""
    import re

    for _ in range(3):  # the kernel can skip a line while others change
        with open(SOCKETS, "rb") as table:
            found = re.findall(rf"(?m)^(?:\S+ +){{6}}([0-9]+) {pattern}$".encode(), table.read())
        if found:
            break
    return set(found)


def await_exec(name: str) -> bool:
    """Wait until exec is gone. Return False if it has finished the work itself."""
    with open(SOCKETS, "rb") as table:  # without `re`, since exec waits for this
        is_in_sight = name.encode() in table.read()
    print("ready", flush=True)
    order = sys.stdin.buffer.read(1)
    if order == DISMISS:
        return False
    if order != SWEEP:
        if not is_in_sight:
            time.sleep(RELIEF_SECONDS)
        while sockets(name):
            time.sleep(0.1)
    return True


def ask(orders: "dict[str, Any]") -> "str | None":
    """Return the job's submit time while it holds its nodes, "" once it does not, and None without an answer."""
    import subprocess

    try:
        pipe = subprocess.PIPE
        reply = subprocess.run(orders["ask"], env=orders["env"], stdout=pipe, stderr=pipe, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    if reply.returncode:
        return "" if b"Invalid job id" in reply.stderr else None
    rows = (line.split(None, 2) for line in reply.stdout.decode(errors="replace").splitlines())
    return next((row[2] for row in rows if len(row) == 3 and row[0] == orders["job"] and row[1] in HOLDING), "")


def watch(label: str, inodes: "set[bytes]", pattern: str) -> bool:
    """Wait until these sockets have closed. Return False as soon as the script has removed everything itself."""
    while True:
        with contextlib.suppress(OSError, ValueError):
            if not (label.startswith(PINS) or any(find(label))):
                return False
        for _ in range(10):
            if not any(inodes & sockets(pattern) for _ in range(2)):
                return True
            time.sleep(0.2)


def await_job(label: str) -> bool:
    """Wait for the job's end. The controller is asked only while none of the job's sockets is open here."""
    import json

    orders = json.loads(sys.stdin.readline())
    pattern = orders["sockets"]
    if "ask" not in orders:
        inodes = sockets(pattern)
        if not inodes:
            sys.exit("it cannot see the job's processes.")
        print("ready", flush=True)
        return watch(label, inodes, pattern)
    submitted, delay = ask(orders), FIRST_ASK
    if not submitted:
        sys.exit("the scheduler does not tell it that the job runs.")
    print("ready", flush=True)
    while watch(label, sockets(pattern), pattern):
        if all(ask(orders) not in (None, submitted) for _ in range(2)):  # one of SPUR's controllers may lag
            return True
        time.sleep(delay)
        delay = FIRST_ASK if sockets(pattern) else min(delay * 2, SLOWEST_ASK)
    return False


def main(label: str, exec_socket: str = "", *senders: str) -> None:
    request("GET", "/_ping")
    if not (await_exec(exec_socket) if exec_socket else await_job(label)):
        return
    began = seen = time.monotonic()
    while time.monotonic() - seen < QUIET_SECONDS and time.monotonic() - began < GIVE_UP_SECONDS:
        try:
            busy = sweep(label)
        except (OSError, ValueError):
            busy = True
        if busy:
            seen = time.monotonic()
        time.sleep(0.1)
    remove_unstarted_helpers(senders)


if __name__ == "__main__":
    main(*sys.argv[1:])
