"""server.py FOLDER PORT TOKEN: serves the repositories in a folder as GitHub serves private ones, with LFS."""

import base64
import gzip
import http.server
import json
import os
import re
import subprocess
import sys
from pathlib import Path


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        login = base64.b64decode((self.headers["Authorization"] or "").partition(" ")[2]).decode()
        name, request = re.fullmatch(r"/([\w-]+/[\w-]+)(?:\.git)?/(.*)", self.path).groups()
        repository = Path(FOLDER, name, ".git")
        if login.partition(":")[2] != TOKEN:
            self.reply(401, "text/plain", b"")
        elif not repository.exists():
            self.reply(404, "text/plain", b"")
        elif request == "info/refs?service=git-upload-pack":
            refs = b"001e# service=git-upload-pack\n0000" + self.upload_pack(repository, b"", "--advertise-refs")
            self.reply(200, "application/x-git-upload-pack-advertisement", refs)
        elif request == "git-upload-pack":
            body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
            self.reply(200, "application/x-git-upload-pack-result", self.upload_pack(repository, body))
        elif request == "info/lfs/objects/batch":
            objects = [wanted | self.download(name, wanted["oid"]) for wanted in json.loads(body)["objects"]]
            self.reply(200, "application/vnd.git-lfs+json", json.dumps({"objects": objects}).encode())
        else:
            self.reply(200, "application/octet-stream", (repository / request).read_bytes())

    do_GET = do_POST = answer

    def upload_pack(self, repository, body, *flags):
        git = ["git", "-c", "uploadpack.allowAnySHA1InWant=true", "upload-pack", "--stateless-rpc", *flags, repository]
        variables = os.environ | {"GIT_PROTOCOL": self.headers["Git-Protocol"] or ""}
        return subprocess.run(git, input=body, env=variables, capture_output=True).stdout

    def download(self, name, oid):
        url = f"http://{self.headers['Host']}/{name}/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"
        return {"actions": {"download": {"href": url}}}

    def reply(self, status, kind, content):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()
        self.wfile.write(content)


FOLDER, PORT, TOKEN = sys.argv[1:]
with http.server.ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
