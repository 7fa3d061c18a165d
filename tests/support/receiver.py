"""A server on loopback that receives callbacks, and the settings that let them go there."""

import base64
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

SECRET = "whsec_" + base64.b64encode(b"a made-up secret of 32 bytes ...").decode()


@dataclass
class Call:
    path: str
    headers: dict
    body: bytes

    def verified(self, secret=SECRET):
        return Webhook(secret).verify(self.body, self.headers)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = Call(self.path, dict(self.headers), body)
        self.server.calls.append(call)
        self.send_response(self.server.answer(call))
        self.send_header("location", f"{self.server.url}/hooks/redirected")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def receiving(folder):
    """Yield a server with `url`, `calls`, `config`, and `answer`, which gives a call's status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        (folder / "secret").write_text(SECRET + "\n")
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.config = {"allow": [f"{server.url}/hooks"], "secret_file": folder / "secret"}
        server.calls = []
        server.answer = lambda call: 204
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
