"""A git and LFS server on the loopback interface, which demands a token."""

import base64
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

GIT = shutil.which("git")


class GitServer(http.server.ThreadingHTTPServer):
    """Serves the repositories below `root`, which are not bare. With no token it is public."""

    def __init__(self, root, token="", port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.root, self.token = Path(root), token
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.passwords = set()  # all that it was sent
        self.downloads = []  # the size of each pack or LFS file that it has sent
        self.moved_to = ""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        password = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode().partition(":")[2]
        self.server.passwords |= {password} - {""}
        repository, is_lfs, rest = self.path.partition(".git/info/lfs/")
        if self.server.token and password != self.server.token:
            self.answer(401, b"", {"WWW-Authenticate": 'Basic realm="git"'})
        elif self.server.moved_to:
            self.answer(302, b"", {"Location": self.server.moved_to + self.path})
        elif is_lfs and body:
            objects = [self.offer(repository, one) for one in json.loads(body)["objects"]]
            self.answer(200, json.dumps({"objects": objects}).encode(), {"Content-Type": "application/json"})
        elif is_lfs:
            self.server.downloads.append(self.stored(repository, rest).stat().st_size)
            self.answer(200, self.stored(repository, rest).read_bytes(), {})
        else:
            self.serve_git(body)

    do_POST = do_GET

    def stored(self, repository, oid):
        return self.server.root / repository[1:] / ".git/lfs/objects" / oid[:2] / oid[2:4] / oid

    def offer(self, repository, wanted):
        if not self.stored(repository, wanted["oid"]).exists():
            return wanted | {"error": {"code": 404, "message": "Object does not exist on the server"}}
        address = f"{self.server.url}{repository}.git/info/lfs/{wanted['oid']}"
        return wanted | {"actions": {"download": {"href": address}}}

    def serve_git(self, body):
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.defpath,
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path.replace(".git/", "/"),
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        reply = subprocess.run([GIT, "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = reply.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.server.downloads += [len(content)] if b"PACK" in content else []
        self.answer(int(headers.pop("Status", "200")[:3]), content, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
