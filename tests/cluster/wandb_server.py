"""As much of a private Weights & Biases server as its client needs, on loopback."""

import base64
import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "raytrain-neuro", "entity": {"id": "e", "name": "lab"}}
ANSWERS = {
    "upsertBucket": {"upsertBucket": {"bucket": {"id": "b", "name": "run", "project": PROJECT}, "inserted": True}},
    "createRunFiles": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}},
    "viewer": {"viewer": {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}},
}


@contextmanager
def wandb_server():
    """Gives its URL, and a list with the login and the body of each request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = (gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body).decode()
            requests.append((base64.b64decode(self.headers["Authorization"].split()[1]).decode(), body))
            answer = json.dumps({"data": next((one for word, one in ANSWERS.items() if word in body), {})}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
