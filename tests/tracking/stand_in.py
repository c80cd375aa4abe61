"""As much of a wandb server, on loopback, as a run needs to log in and report."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40
_PROJECT = {"id": "p", "name": "isotrain", "entity": {"id": "e", "name": "tester"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = json.loads(body)
        if self.server.refuses_rows and "file_stream" in self.path:
            return self.send_error(503)
        self.server.requests.append((self.path, request))
        name = (request.get("variables") or {}).get("name")
        data = {
            "viewer": {"id": "u", "entity": "tester", "username": "tester", "flags": "{}"},
            "serverInfo": {"features": []},
            "model": {**_PROJECT, "bucket": None},
            "upsertBucket": {"bucket": {"id": "b", "name": name, "project": _PROJECT}},
            "createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []},
        }
        data["model"]["sweep"] = {"id": "s", "config": self.server.sweep, "runs": {"edges": []}}
        data["project"], data["createAgent"] = data["model"], {"agent": {"id": "a"}}
        if "agentHeartbeat" in request.get("query", ""):
            commands, self.server.commands = self.server.commands, []
            data["agentHeartbeat"] = {"agent": {"id": "a"}, "commands": json.dumps(commands)}
        reply = json.dumps({"data": data} if "graphql" in self.path else {}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.url = [], f"http://127.0.0.1:{self.server_port}"
        self.refuses_rows = False
        self.sweep, self.commands = "", []  # what an agent is told

    def runs(self):
        """The settings of each run as it was first sent."""
        sent = (r["variables"] for _, r in self.requests if "upsertBucket" in r.get("query", ""))
        return list({run["name"]: run for run in reversed(list(sent))}.values())[::-1]

    def history(self):
        streams = (r.get("files", {}).get("wandb-history.jsonl", {}) for _, r in self.requests)
        return [json.loads(line) for stream in streams for line in stream.get("content", [])]


@contextlib.contextmanager
def serving():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
