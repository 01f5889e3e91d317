"""A stand-in for a site's Docker authorization plugin. It denies the containers that its rules name.

    authz.py LEVEL

The rules are the words of RULES, which is read for each request, so a test can change them. A word is an option,
the source of a bind, or a route of the API, in which * stands for anything.
"""

import base64
import json
import os
import re
import socketserver
import sys
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler
from pathlib import Path

SOCKET, RULES = Path("/run/docker/plugins/rig-authz.sock"), Path("/etc/docker/denied")
# The tests' own containers bind what lies below /home and /dev, so only those folders themselves are denied.
HOST = "/ /dev /proc /proc/* /home --pid=host --privileged"
LEVELS = {"host": HOST, "socket": f"{HOST} /run /run/docker.sock"}


def asked_for(host):
    """Yield what the HostConfig of a create request asks for, in the words of the rules."""
    sources = [bind.partition(":")[0] for bind in host.get("Binds") or () if bind.startswith("/")]
    sources += [mount["Source"] for mount in host.get("Mounts") or () if mount.get("Type") == "bind"]
    yield from map(os.path.realpath, sources)
    yield from (f"--device={device['PathOnHost']}" for device in host.get("Devices") or ())
    yield from ("--device-cgroup-rule" for _ in host.get("DeviceCgroupRules") or ())
    yield from ("--gpus" for _ in host.get("DeviceRequests") or ())
    yield from (f"--cap-add={name}" for name in host.get("CapAdd") or ())
    yield from (f"--security-opt={option}" for option in host.get("SecurityOpt") or ())
    yield from (f"--{name.lower()}={host.get(f'{name}Mode')}" for name in ("Pid", "Userns", "Network", "Ipc"))
    if host.get("Privileged"):
        yield "--privileged"


def decide(request):
    rules, route = RULES.read_text().split(), re.sub(r"^/v[0-9.]+|\?.*", "", request["RequestUri"])
    words = [route]
    if route == "/containers/create":
        words += asked_for(json.loads(base64.b64decode(request.get("RequestBody", "")) or "{}").get("HostConfig") or {})
    for word in words:
        if any(fnmatch(word, rule) for rule in rules):
            return {"Allow": False, "Msg": f"{word} is not allowed here"}
    return {"Allow": True}


class Plugin(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = (
            decide(json.loads(body)) if self.path.endswith("AuthZReq") else {"Allow": True, "Implements": ["authz"]}
        )
        encoded = json.dumps(answer).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(encoded), encoded))


class Server(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 1024


if __name__ == "__main__":
    RULES.write_text(LEVELS[sys.argv[1]])
    SOCKET.parent.mkdir(parents=True, exist_ok=True)
    Server(str(SOCKET), Plugin).serve_forever()
