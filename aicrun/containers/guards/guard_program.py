"""The guard: it runs in a container, and once its exec is gone, removes all that carries a label.

Its input ends when exec does, and also when only the client that carries it dies. So it then looks for exec itself.
One that is started "for-job" waits for the end of a job instead. With the label of a job's pins, it removes those.

The host's own Python runs this text with nothing else in reach, so it keeps to what 3.6 has.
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
PROC = "/host-proc"
PINS, PIN_PREFIX = "aicrun.pins=", "localhost/aicrun-pins/"
# Among a process's flags, and its pending signals. One that hangs in a file system may take long to go.
_EXITING, _KILLED = 4, 1 << 8


def send(link: socket.socket, method: str, path: str) -> None:
    link.settimeout(30)
    link.connect("/engine.sock")
    link.sendall(f"{method} {path} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())


def request_all(method: str, paths: "list[str]") -> None:
    """The engine answers a kill only once the container is dead, so all are sent before any answer is awaited."""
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
    """The ids of containers, and the paths of networks and volumes."""
    containers = [found["Id"] for found in listed("/containers/json", label=[label])]
    others = ["/networks/" + found["Id"] for found in listed("/networks", label=[label])]
    others += ["/volumes/" + found["Name"] for found in listed("/volumes", label=[label])["Volumes"] or ()]
    return containers, others


def remove_unstarted_errands(senders: "tuple[str, ...]") -> None:
    """One that has started is left to finish, and then goes by itself."""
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
    """Whether anything was there."""
    if label.startswith(PINS):
        return remove_pins(label)
    containers, others = find(label)
    request_all("POST", [f"/containers/{one}/kill" for one in containers])  # that frees the GPUs, and removing is slow
    request_all("DELETE", [f"/containers/{one}?force=1&v=1" for one in containers])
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


def await_exec(keepers: "tuple[str, ...]") -> bool:
    """Each keeper is PID/START_TIME. False if exec has finished the work itself."""
    located = [(locate(pid, started), started) for pid, _, started in (keeper.partition("/") for keeper in keepers)]
    seen_here = [(pid, started) for pid, started in located if pid]
    print("ready", flush=True)
    order = sys.stdin.buffer.read(1)
    if order == DISMISS:
        return False
    if order != SWEEP:
        if keepers and not seen_here:
            time.sleep(RELIEF_SECONDS)
        while any(start_time(pid) == started for pid, started in seen_here):
            time.sleep(0.02)
    return True


def steps_of(job: str) -> "list[tuple[str, str]]":
    found = []
    for pid in filter(str.isdigit, os.listdir(PROC)):
        with contextlib.suppress(OSError), open(f"{PROC}/{pid}/comm", "rb") as name:
            if name.read().startswith(b"slurmstepd"):
                with open(f"{PROC}/{pid}/cmdline", "rb") as title:
                    if title.read().startswith(f"slurmstepd: [{job}.".encode()):
                        found.append((pid, start_time(pid)))
    return [step for step in found if step[1]]


def ask(orders: "dict[str, Any]") -> "str | None":
    """The job's submit time while it holds its nodes, and else nothing. None without an answer."""
    import subprocess

    def as_user() -> None:
        os.chroot("/host")
        os.chdir("/")
        os.setgroups(orders["groups"])
        os.setgid(orders["gid"])
        os.setuid(orders["uid"])

    try:
        pipe = subprocess.PIPE
        reply = subprocess.run(
            orders["ask"], env=orders["env"], preexec_fn=as_user, stdout=pipe, stderr=pipe, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    if reply.returncode:
        return "" if b"Invalid job id" in reply.stderr else None
    rows = (line.split(None, 2) for line in reply.stdout.decode(errors="replace").splitlines())
    return next((row[2] for row in rows if len(row) == 3 and row[0] == orders["job"] and row[1] in HOLDING), "")


def watch(label: str, steps: "list[tuple[str, str]]") -> bool:
    """Until these processes have ended. False as soon as the script has removed everything itself."""
    while True:
        with contextlib.suppress(OSError, ValueError):
            if not (label.startswith(PINS) or any(find(label))):
                return False
        for _ in range(40):
            if not any(start_time(pid) == started for pid, started in steps):
                return True
            time.sleep(0.05)


def await_job(label: str) -> bool:
    """The controller is asked only while no step of the job runs here."""
    import json

    orders = json.loads(sys.stdin.readline())
    if "processes" in orders:
        located = [(locate(pid, started), started) for pid, started in orders["processes"]]
        if not any(pid for pid, _ in located):
            sys.exit("it cannot see the job's processes.")
        print("ready", flush=True)
        return watch(label, [(pid, started) for pid, started in located if pid])
    submitted, delay = ask(orders), FIRST_ASK
    if not submitted:
        sys.exit("the scheduler does not tell it that the job runs.")
    print("ready", flush=True)
    while watch(label, steps_of(orders["job"])):
        if all(ask(orders) not in (None, submitted) for _ in range(2)):  # one of SPUR's controllers may lag
            return True
        time.sleep(delay)
        delay = FIRST_ASK if steps_of(orders["job"]) else min(delay * 2, SLOWEST_ASK)
    return False


def main(label: str, *words: str) -> None:
    request("GET", "/_ping")
    if not (await_job(label) if words == ("for-job",) else await_exec(words)):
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
    remove_unstarted_errands(words)


if __name__ == "__main__":
    main(*sys.argv[1:])
