"""The guard: it runs in a container, and if its input ends without a word, removes all that carries a label.

The host's own Python runs this text with nothing else in reach, so it keeps to what 3.6 has.
"""

import socket
import sys
import time

QUIET_SECONDS = 1.5  # a client that died with the job may have left a create in flight
GIVE_UP_SECONDS = 120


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


def main(label: str) -> None:
    request("GET", "/_ping")
    print("ready", flush=True)
    if sys.stdin.buffer.read(1):  # exec has finished the work itself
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


if __name__ == "__main__":
    main(sys.argv[1])
