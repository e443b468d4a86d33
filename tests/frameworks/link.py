"""A loopback proxy between one mount and the store, where a test can delay each change or cut the link."""

import http.client
import http.server
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

# A request of this size carries tensors. Everything else that a framework writes in these tests is smaller.
BULK_BYTES = 256 << 10


class Link(http.server.ThreadingHTTPServer):
    """A change is a request that writes or deletes, except for warmfs's own notes, which follow the clock."""

    request_queue_size = 256

    def __init__(self, store: str) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.store, self.endpoint = urlsplit(store).netloc, f"http://127.0.0.1:{self.server_port}"
        # Once this is set, nothing more reaches the store.
        self.cut = threading.Event()
        # It gets the request's target and size, and may wait or cut the link.
        self.before_change: Callable[[str, int], None] = lambda target, size: None
        # No other change is made while it runs.
        self.after_change: Callable[[], None] = lambda: None
        self.changes: list[str] = []
        self.bulk_bytes = 0
        self.turn = threading.Lock()


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Link

    def handle(self) -> None:
        # The client is killed in the middle of its requests.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def relay(self) -> None:
        link, size = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if self.command in ("GET", "HEAD") or "/.warmfs/" in self.path:
            self.reply(*self.ask_store(body))
            return
        link.before_change(self.path, size)
        with link.turn:
            answer = self.ask_store(body)
            link.changes.append(f"{self.command} {self.path.split('?')[0]}, {size} bytes")
            link.bulk_bytes += size if size >= BULK_BYTES else 0
            link.after_change()
        self.reply(*answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def is_abandoned(self) -> bool:
        """A delayed request that the client gave up must not land after the ones that it sent next."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0)) and not self.connection.recv(1, socket.MSG_PEEK)

    def ask_store(self, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        if self.server.cut.is_set() or self.is_abandoned():
            raise ConnectionAbortedError
        with closing(http.client.HTTPConnection(self.server.store)) as store:
            store.request(self.command, self.path, body or None, dict(self.headers))
            response = store.getresponse()
            return response, response.read()

    def reply(self, response: http.client.HTTPResponse, body: bytes) -> None:
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if response.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def link_to(store: str) -> Iterator[Link]:
    with Link(store) as link:
        threading.Thread(target=link.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield link
        finally:
            link.cut.set()
            link.shutdown()
