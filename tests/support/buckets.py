"""An S3 server on loopback, from moto, with outages that a test can switch on and off.

    with serve_bucket(monkeypatch) as store:
        Bucket(store.url).put("a.png", b"...")
        store.outage = True

Child processes inherit the endpoint and the made-up credentials, so obstore never looks for others.
"""

import os
import secrets
import threading
from collections import Counter
from contextlib import contextmanager

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

from quadtone.api.object_path import connection_to
from support.clouds import CLOUD_PREFIXES, SECRET, variables_for


class QuietHandler(WSGIRequestHandler):
    def log(self, *args):
        """Log nothing, since a request's line may hold a signature."""


class FakeStore:
    """One new bucket, and the WSGI application that serves it."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self.name = f"bucket{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.endpoint = None
        self.outage = False  # every request gets 503
        self.denied = False  # every request gets 403
        self.conflicts = False  # every PUT gets 409
        self.failures = 0  # the requests that got any of these
        self.puts = Counter()  # the successful writes of each key
        self.bytes_received = 0
        # Called with each request's method and key, before and after it is served.
        self.before_request = lambda method, key: None
        self.after_request = lambda method, key: None
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()  # moto's conditional writes are not atomic
        self._direct("PUT", "")

    def __call__(self, environ, start_response):
        request = Request(environ)
        key = request.path.removeprefix(f"/{self.name}").removeprefix("/")
        self.before_request(request.method, key)
        if self.outage:
            response = self._fail(request, 503, "ServiceUnavailable")
        elif self.denied:
            response = self._fail(request, 403, "AccessDenied")
        elif self.conflicts and request.method == "PUT":
            response = self._fail(request, 409, "ConditionalRequestConflict")
        else:
            response = self._serve(request, key)
            self.after_request(request.method, key)
        return response(environ, start_response)

    def __iter__(self):
        return iter(self._objects())

    def keys(self):
        return set(self._objects())

    def read(self, key):
        return self._objects()[key].value

    def content_type(self, key):
        return self._direct("HEAD", key).headers["Content-Type"]

    def write(self, key, data):
        """Store an object without counting it in `puts`."""
        self._direct("PUT", key, data)

    def delete(self, key):
        self._direct("DELETE", key)

    def _objects(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        with self._lock:
            bucket = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_bucket(self.name)
            return dict(bucket.keys.items())

    def _direct(self, method, key, data=b""):
        path = f"/{self.name}/{key}".removesuffix("/")
        headers = {"Authorization": "test", "Content-Type": "application/octet-stream"}
        with self._lock:
            response = self._moto.test_client().open(
                path, method=method, data=data, headers=headers
            )
        assert response.status_code < 300, response.text
        return response

    def _serve(self, request, key):
        with self._lock:
            response = Response.from_app(self._moto, request.environ, buffered=True)
            self.bytes_received += request.content_length or 0
            is_whole_put = request.method == "PUT" and "uploadId" not in request.args
            completes_upload = request.method == "POST" and "uploadId" in request.args
            if response.status_code == 200 and (is_whole_put or completes_upload):
                self.puts[key] += 1
        return response

    def _fail(self, request, status, code):
        """Answer with an error that quotes a secret, as S3's own may."""
        self.failures += 1
        request.get_data()
        body = f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>"
        return Response(body, status, content_type="application/xml")


def clear_cloud_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(CLOUD_PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@contextmanager
def serve_bucket(monkeypatch):
    """Serve a new bucket from a thread, and point this process's environment at it."""
    clear_cloud_variables(monkeypatch)
    connection_to.cache_clear()
    store = FakeStore()
    server = make_server("127.0.0.1", 0, store, threaded=True, request_handler=QuietHandler)
    store.endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in variables_for(store.endpoint).items():
        monkeypatch.setenv(name, value)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield store
    finally:
        server.shutdown()
        thread.join()
