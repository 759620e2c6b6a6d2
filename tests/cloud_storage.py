"""As much of Cloud Storage's JSON API as gcsfs uses here, on 127.0.0.1, with no credentials."""

import base64
import hashlib
import json
import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

# Even an anonymous client would ask a cloud's metadata server where it runs.
os.environ |= {"GCSFS_NO_TELEMETRY": "true", "NO_GCE_CHECK": "true"}


class Bucket(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.failing = {}, set()  # Requests by these methods get status 409.
        self._times = {}

    def put(self, name, content=b""):
        self.objects[name], self._times[name] = content, datetime.now(UTC)
        return self.describe(name)

    def describe(self, name):
        content = self.objects[name]
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "updated": self._times[name].strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }

    def listing(self, prefix, delimiter):
        rests = sorted(x.removeprefix(prefix) for x in self.objects if x.startswith(prefix))
        deeper = [x for x in rests if delimiter and delimiter in x]
        return {
            "kind": "storage#objects",
            "items": [self.describe(prefix + x) for x in rests if x not in deeper],
            "prefixes": sorted({prefix + x.partition("/")[0] + "/" for x in deeper}),
        }


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        bucket, url = self.server, urlsplit(self.path)
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command in bucket.failing:
            return self.reply({"error": {"code": 409, "message": "Not now"}}, 409)
        if self.command == "POST":
            return self.post(url.path, body)
        if not name:
            return self.reply(bucket.listing(query.get("prefix", ""), query.get("delimiter")))
        if name not in bucket.objects:
            return self.reply({}, 404)
        if self.command == "DELETE":
            del bucket.objects[name]
            return self.reply(b"", 204)
        if query.get("alt") != "media":
            return self.reply(bucket.describe(name))
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        return self.reply(bucket.objects[name][int(first) : int(last) + 1 if last else None])

    do_GET = do_DELETE = do_POST = answer

    def post(self, path, body):
        if "batch" not in path:  # An upload, in one piece.
            parts = re.fullmatch(rb"(--\S+)\n.*?\n\n(.*?)\n\1\n.*?\n\n(.*)\n\1--", body, re.DOTALL)
            return self.reply(self.server.put(json.loads(parts[2])["name"], parts[3]))
        names = re.findall(r"DELETE \S+?/o/(\S+)", body.decode())
        found = [self.server.objects.pop(unquote(name), None) is not None for name in names]
        answers = "".join(f"--part\nHTTP/1.1 {204 if x else 404}\n" for x in found)
        return self.reply(f"{answers}--part--".encode(), kind="multipart/mixed; boundary=part")

    def reply(self, content, status=200, kind="application/json"):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        with suppress(ConnectionError):  # gcsfs asks two questions at once, and drops the slower.
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
