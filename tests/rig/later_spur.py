"""later_spur.py RIG_DIR: makes the real SPUR 0.8 behave as its later source describes.

- It stands in front of the controller, and turns the ids in GetJob's replies into PCI addresses.
- It plays spurauthd, and wants one of its credentials for each GetJob. SPUR 0.8's own commands need none.
- It puts each process of a job into a real device cgroup, and hides the other GPUs from it as the driver does.
"""

import asyncio
import os
import re
import secrets
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

AUDIENCE, EPOCH = b"spur/rig/controller/head", 0xFEDC_BA98_7654_3210
ALWAYS_ALLOWED = ["1:3", "1:5", "1:7", "1:8", "1:9", "5:0", "5:1", "5:2", "136:*", "10:229"]
HIDDEN_FILES = ("properties", "gpu_id")


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def fields(data):
    return [(found.field_number, found.data) for found in UnknownFieldSet(Empty.FromString(data))]


def rewrite(data, path, change):
    """Apply `change` to each message that these field numbers lead to."""
    if not path:
        return change(data)
    return b"".join(field(n, rewrite(value, path[1:], change) if n == path[0] else value) for n, value in fields(data))


def address_id(domain, location):
    """Return the id of a GPU whose KFD node has these properties. The last three bits number a card's partitions."""
    return domain << 24 | location >> 3 << 11 | location & 7


PING = field(5, b"rig") + field(6, AUDIENCE) + field(7, EPOCH)


class Mint(socketserver.ThreadingUnixStreamServer):
    """spurauthd, whose credentials are good for one call."""

    def __init__(self, path):
        super().__init__(str(path), None)
        os.chmod(path, 0o666)
        self.issued = set()

    def finish_request(self, link, _):
        head = b"SPURMNT1\0\1"
        wanted = head + b"\1" + struct.pack(">I", len(AUDIENCE)) + AUDIENCE + struct.pack(">Q", EPOCH)
        with link.makefile("rb") as stream:
            is_wrong = stream.read(int.from_bytes(stream.read(4), "big")) != wanted
        words = "bad request" if is_wrong else secrets.token_urlsafe()
        self.issued.add(f"Bearer {words}")
        reply = head + struct.pack(">?I", is_wrong, len(words)) + words.encode()
        link.sendall(struct.pack(">I", len(reply)) + reply)

    def accepts(self, authorization):
        is_known = authorization in self.issued
        self.issued.discard(authorization)
        return is_known


class Confiner(socketserver.UnixStreamServer):
    """Serves later-spur.c."""

    def __init__(self, folder, gpus):
        super().__init__("/run/rig/confine.sock", None)
        os.chmod(self.server_address, 0o666)
        self.folder, self.gpus, self.held = folder, gpus, {}

    def finish_request(self, link, _):
        pid, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        with link.makefile() as stream:
            host, job, variable = stream.readline().split(" ")
        # The nodes share one hierarchy, so the node's number stands where SPUR has the attempt's.
        cgroup = Path(f"/sys/fs/cgroup/devices/spur/job_{job}_{host[-1]}")
        if cgroup not in self.held:
            self.held[cgroup] = [self.gpus[int(rank)] for rank in re.findall(r"\d+", self.ranks(host, job, variable))]
            self.create(cgroup)
        (cgroup / "cgroup.procs").write_text(str(pid))
        # Like a denied GPU's properties, /dev/fuse opens, and then fails each read with EPERM.
        hidden = [gpu for gpu in self.gpus if gpu not in self.held[cgroup]]
        mounts = "".join(f"mount --bind /dev/fuse {gpu['node']}/{name}\n" for gpu in hidden for name in HIDDEN_FILES)
        subprocess.run(["nsenter", "--target", str(pid), "--mount", "sh", "-ec", mounts], check=True)
        link.sendall(b"\n")

    def ranks(self, host, job, variable):
        """A batch script is its job's first process, and has the variable. For other jobs spurd logs the GPUs."""
        log = re.sub(r"\x1b\[[0-9;]*m", "", (self.folder / f"log/spurd-{host}.log").read_text())
        logged = re.search(rf"registered srun allocation job_id={job} .*gpus=(\[.*\])", log)
        return logged[1] if logged else variable

    def create(self, cgroup):
        cgroup.mkdir(parents=True)
        (cgroup / "devices.deny").write_text("a")
        own = [device for gpu in self.held[cgroup] for device in ("511:0", f"226:{gpu['drm_render_minor']}")]
        # SPUR 0.8 fills a job's /dev/dri by copying every node of the host's.
        for rule in ("c *:* m", *(f"c {device} rwm" for device in ALWAYS_ALLOWED + own)):
            (cgroup / "devices.allow").write_text(rule)


class Front(grpc.GenericRpcHandler):
    """Passes each call on to the real controller."""

    def __init__(self, mint, gpus):
        self.mint, self.gpus, self.controller = mint, gpus, grpc.aio.insecure_channel("127.0.0.1:6816")

    def service(self, call):
        headers, method = dict(call.invocation_metadata), call.method.rpartition("/")[2]
        is_spurs_own = "tonic" in headers.get("user-agent", "")

        async def answer(request, context):
            if method == "GetJob" and not (is_spurs_own or self.mint.accepts(headers.get("authorization"))):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "authentication required")
            try:
                reply = await self.controller.unary_unary(call.method)(request, wait_for_ready=True)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details())
            if method == "GetJob":
                return rewrite(reply, [40, 3, 2, 1], self.by_address)
            return reply + PING if method == "Ping" else reply

        return grpc.unary_unary_rpc_method_handler(answer)

    def by_address(self, device):
        known = dict(fields(device))
        gpu = self.gpus[known.get(1, 0)]
        return field(1, address_id(gpu["domain"], gpu["location_id"])) + field(2, known[2])


def gpus_by_rank():
    gpus = []
    for node in Path("/sys/class/kfd/kfd/topology/nodes").iterdir():
        properties = {key: int(value) for key, value in map(str.split, (node / "properties").read_text().splitlines())}
        if properties["simd_count"]:
            gpus.append({"domain": 0, **properties, "node": node})
    return sorted(gpus, key=lambda gpu: (gpu["domain"], gpu["location_id"]))


async def main(folder):
    gpus = gpus_by_rank()
    os.makedirs("/run/spur/rig")
    mint = Mint("/run/spur/rig/auth.sock")
    for helper in (mint, Confiner(folder, gpus)):
        threading.Thread(target=helper.serve_forever, daemon=True).start()
    server = grpc.aio.server(handlers=[Front(mint, gpus)])
    server.add_insecure_port("127.0.0.1:6817")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
