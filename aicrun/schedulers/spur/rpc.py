"""The controller's GetJob call, over gRPC. No SPUR command prints the GPUs that a job was given."""

import functools
import os
import socket
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from aicrun import limits, trace
from aicrun.errors import Refusal, Unreachable

CONNECT_TIMEOUT = 2
CALL_TIMEOUT = 10
MAX_REPLY_BYTES = 4 << 20
_RUNNING = 1
_NOT_FOUND, _DENIED, _UNAUTHENTICATED = "5", "7", "16"

# The fields that aicrun reads, as (name, number, type). A list is a repeated field.
_MESSAGES: dict[str, list[tuple[str, int, Any]]] = {
    "Request": [("job_id", 1, "uint32")],
    "Device": [("device_id", 1, "uint32"), ("count", 2, "uint64")],
    "Devices": [("devices", 1, ["Device"])],
    "Kind": [("name", 1, "bytes"), ("value", 2, "Devices")],
    "Resources": [("kinds", 3, ["Kind"])],
    "Job": [
        ("job_id", 1, "uint32"),
        ("user", 3, "string"),
        ("state", 7, "uint32"),
        ("nodelist", 23, "string"),
        ("resources", 40, "Resources"),
        ("array_job_id", 50, "uint32"),
    ],
}


def get_job(controllers: Sequence[str], job_id: int) -> dict[str, Any]:
    """`gpus` maps each id to the number of nodes on which the job holds it."""
    request = _message("Request")(job_id=job_id).SerializeToString()
    failures = []
    for address in controllers:
        try:
            status, complaint, body = _call(address, request)
        except (OSError, h2.exceptions.H2Error) as error:
            failures.append(f"{address}: {error}")
            continue
        if status == "0":
            return _decode(body, job_id)
        if status in (_DENIED, _UNAUTHENTICATED):
            raise Refusal(f"SPUR's controller at {address} refuses us: {complaint}", "Check SPUR_AUTH_TOKEN.")
        if status == _NOT_FOUND:
            raise Refusal(f"SPUR's controller at {address} does not know job {job_id}: {complaint}")
        failures.append(f"{address}: gRPC status {status or 'missing'} {complaint}")
    raise Unreachable("no SPUR controller answered.", *failures)


def _decode(body: bytes, job_id: int) -> dict[str, Any]:
    try:
        if len(body) < 5 or body[0] or int.from_bytes(body[1:5], "big") != len(body) - 5:
            raise message.DecodeError("bad gRPC frame")
        job = _message("Job").FromString(body[5:])
    except message.DecodeError as error:
        raise Refusal(f"SPUR's reply about job {job_id} cannot be decoded: {error}.") from None
    if job.job_id != job_id or not all(kind.name for kind in job.resources.kinds):
        raise Refusal(f"SPUR's reply about job {job_id} has an unknown form. aicrun needs SPUR 0.5 or later.")
    devices = [device for kind in job.resources.kinds if kind.name == b"gpu" for device in kind.value.devices]
    return {
        "user": job.user,
        "array": str(job.array_job_id),
        "running": job.state == _RUNNING,
        "nodes": job.nodelist if job.HasField("resources") else "",
        "gpus": {str(device.device_id): device.count for device in devices},
    }


def _call(address: str, request: bytes) -> tuple[str, str, bytes]:
    """One unary call. A failure comes as HTTP 200 too, with grpc-status in the headers or trailers."""
    trace.event("calling GetJob at", address)
    host, _, port = address.rpartition(":")
    headers = [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", address),
        (":path", "/slurm.SlurmController/GetJob"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        ("grpc-timeout", f"{CALL_TIMEOUT}S"),
    ]
    if token := _token():
        headers.append(("authorization", f"Bearer {token}"))
    connection = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
    connection.initiate_connection()
    connection.send_headers(1, headers)
    connection.send_data(1, b"\0" + len(request).to_bytes(4, "big") + request, end_stream=True)

    fields: dict[Any, Any] = {}
    body = b""
    deadline = time.monotonic() + CALL_TIMEOUT
    with socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT) as link:
        while len(body) <= MAX_REPLY_BYTES:
            link.settimeout(max(deadline - time.monotonic(), 0.001))
            link.sendall(connection.data_to_send())
            if not (data := link.recv(1 << 16)):
                raise ConnectionError("the connection closed early")
            for event in connection.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    fields.update(event.headers)
                elif isinstance(event, h2.events.DataReceived):
                    body += event.data
                    connection.acknowledge_received_data(event.flow_controlled_length, 1)
                elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    return fields.get("grpc-status", ""), unquote(fields.get("grpc-message", "")), body
    raise ConnectionError(f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB")


def _token() -> str:
    """Where SPUR's own commands look. Like them, ignore a file that others can read."""
    if token := os.environ.get("SPUR_AUTH_TOKEN", "").strip():
        return token
    try:
        with open(os.path.expanduser("~/.spur/token")) as file:
            return "" if os.fstat(file.fileno()).st_mode & 0o077 else file.read(limits.FILE).strip()
    except OSError:
        return ""


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="aicrun_spur.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        shape = file.message_type.add(name=name)
        for field_name, number, kind in fields:
            repeated = isinstance(kind, list)
            entry = shape.field.add(name=field_name, number=number)
            entry.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if (kind := kind[0] if repeated else kind) in _MESSAGES:
                entry.type, entry.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                entry.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
