"""Sits in front of the test S3 server, counts what is written, and lets a test step in."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop"  # Close the connection without passing the request on.
DROP_ANSWER = "drop the answer"  # Pass it on, then close the connection.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        action = self.server.meddle(self.command, self.path) if len(body) == length else DROP
        if isinstance(action, int):
            self.answer(action, [], b"<Error><Code>Injected</Code></Error>")
            return
        if action != DROP:
            upstream = HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(
                self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
            )
            response = upstream.getresponse()
            data = response.read()
            upstream.close()
            if self.command == "PUT" and response.status == 200 and action is None:
                self.server.written[self.path] += 1
        if action is None:
            self.answer(response.status, response.getheaders(), data)
        else:
            self.close_connection = True

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def answer(self, status, headers, data):
        headers = {name: value for name, value in headers if name != "Transfer-Encoding"}
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(data))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def handle(self):
        with suppress(ConnectionError):  # Tests kill the clients.
            super().handle()


@contextmanager
def s3_proxy(upstream_port):
    """Set `meddle(method, path)` to return a status to answer with, DROP, DROP_ANSWER or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        server.upstream_port, server.written, server.meddle = upstream_port, Counter(), lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
