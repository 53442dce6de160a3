"""A web server on loopback that serves a dict, and misbehaves on request."""

import gzip
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = [
    "429",
    "500",
    "stall",
    "silence",
    "truncate",
    "throttle",
    "no ranges",
    "no length",
    "drop",
]
_PAGE = 2  # files in a page of a listing


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        if "/resolve/" in self.path:  # as on Hugging Face, where any change makes a new commit
            commit = hashlib.sha1(repr(self.server.files).encode()).hexdigest()
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()

    def _listing(self, url):
        """As Hugging Face's /api/KIND/OWNER/NAME/tree/REVISION/FOLDER answers."""
        _, _, kind, owner, repository, _, revision, *rest = url.path.split("/")
        prefix = f"{kind}/{owner}/{repository}/resolve/{unquote(revision)}/"
        folder = prefix + "".join(f"{unquote(part)}/" for part in rest)
        names = [name[len(prefix) :] for name in self.server.files if name.startswith(folder)]
        if not names:
            return self._head(404, X_Error_Code="EntryNotFound", Content_Length=0)
        start = int(url.query.partition("cursor=")[2] or 0)
        page = [dict(type="file", path=name, size=1, oid="0") for name in names[start:][:_PAGE]]
        link = f'<{self.server.url}{url.path}?cursor={start + _PAGE}>; rel="next"'
        self._head(200, **({"Link": link} if names[start + _PAGE :] else {}))
        self.wfile.write(json.dumps(page).encode())

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        name, fault = unquote(url.path[1:]), next(server.faults, None)
        name = re.sub("/resolve/[0-9a-f]{40}/", "/resolve/main/", name)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start, fault, self.headers.get("Authorization")))
        if gate := server.gates.get(name):
            gate.wait(60)
        if fault == "silence":
            time.sleep(server.stall_seconds)
        if fault in ("drop", "silence"):
            return None
        if fault in ("429", "500"):
            return self._head(int(fault), Retry_After=0, Content_Length=0)
        if name in server.failing:
            return self._head(server.failing[name], Content_Length=0)
        if name.startswith("api/"):
            return self._listing(url)
        if name in server.redirects:
            return self._head(302, Location=server.redirects[name], Content_Length=0)
        if (content := server.files.get(name)) is None:
            return self._head(404, X_Error_Code="EntryNotFound", Content_Length=0)
        encoding = {}
        if name in server.encoded:
            content, encoding = gzip.compress(content, mtime=0), {"Content_Encoding": "gzip"}
        if fault in ("no ranges", "no length"):
            start = 0
        if start and start >= len(content):
            return self._head(416, Content_Range=f"bytes */{len(content)}", Content_Length=0)
        body, headers = content[start:], {"ETag": hashlib.sha256(content[-9999:]).hexdigest()}
        headers = headers if server.sends_etag else {}
        if fault != "no length":
            headers["Content_Length"] = len(body)
        if start:
            headers["Content_Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._head(206 if start else 200, **headers, **encoding)
        if self.command == "HEAD":
            return None
        third = len(body) // 3
        self.wfile.write(body[:third])
        time.sleep({"stall": server.stall_seconds, "throttle": 0.05}.get(fault, 0))
        if fault not in ("stall", "truncate", "no length"):
            self.wfile.write(body[third:])
            server.sent_at[name] = time.perf_counter()

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    """`faults` gives one for each request in turn. A file with a gate waits until that is set."""

    stall_seconds, sends_etag = 5, True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.gates, self.redirects, self.sent_at = {}, {}, {}, {}
        self.faults, self.requests = iter(()), []
        self.failing = {}  # the status with which each of these names is answered
        self.encoded = set()  # names that are sent with Content-Encoding: gzip
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up, on purpose."""

    def asked_for(self):
        return [name for name, *_ in self.requests]

    def __exit__(self, *_):
        for gate in self.gates.values():
            gate.set()
        self.shutdown()
        self.server_close()
