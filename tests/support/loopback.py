"""A real HTTP server on 127.0.0.1 that answers with whatever a function returns."""

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish="stop", logprobs=None, **message):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content, **message},
        "finish_reason": finish,
    }
    return {
        "choices": [{**choice, "logprobs": logprobs}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 105},
    }


def failure(status, message, headers=None, **fields):
    return Response({"error": {"message": message, **fields}}, status, headers or {})


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def prompt_of(body):
    return (body.get("messages") or body["input"])[-1]["content"]


class Server(ThreadingHTTPServer):
    """`answer(body)` returns the reply's text, a JSON body, a Response, or None to hang up.

    A Response's body may be an iterator, whose pieces are sent as they come; a None among them hangs up.
    """

    request_queue_size = 256

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.bodies, self.headers, self.paths, self.raw = answer, [], [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        with contextlib.suppress(ConnectionError):  # a killed client
            raise

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._answer(b"{}")

    def do_POST(self):
        if data := self.rfile.read(int(self.headers["content-length"])):
            self._answer(data)

    def _answer(self, data):
        body = json.loads(data)
        self.server.raw.append(data)
        self.server.connection = self.connection
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        self.server.paths.append(self.path)
        reply = self.server.answer(body)
        if reply is None:
            self.close_connection = True
            return
        if not isinstance(reply, Response):
            reply = Response(completion(reply) if isinstance(reply, str) else reply)
        self.send_response(reply.status)
        for name, value in {"content-type": "application/json", **reply.headers}.items():
            self.send_header(name, value)
        if isinstance(reply.body, Iterator):
            self._in_pieces(reply.body)
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _in_pieces(self, pieces):
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            if piece is None:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece.encode()), piece.encode()))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass
