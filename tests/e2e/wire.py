"""Servers and clients at the level of bytes, for tests in which timing or framing is the point."""

import http.client
import socket
import threading
import time
from contextlib import suppress

from harness import shut_down

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


class Server:
    """Runs `handler(connection)` in a thread for each connection."""

    def __init__(self, handler, listener=None):
        self.handler, self.connections = handler, []
        self.listener = listener or socket.create_server(("127.0.0.1", 0), backlog=1024)
        if self.listener.family == socket.AF_INET:
            self.port = self.listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                self.connections.append(self.listener.accept()[0])
                threading.Thread(target=self._serve, args=(self.connections[-1],), daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError, EOFError), connection:
            self.handler(connection)

    def close(self):
        shut_down([self.listener, *self.connections])
        self.listener.close()


def read_until(connection, end=b"\r\n\r\n"):
    """Reads nothing past `end`. An agent's health probe sends nothing, so it ends a handler here."""
    data = b""
    while not data.endswith(end):
        if not (byte := connection.recv(1)):
            raise EOFError(data)
        data += byte
    return data


def read_to_end(connection):
    data = bytearray()
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return bytes(data)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def sized(body):
    return b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def connect(port, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), timeout=30, source_address=(source, 0))


def begin(gateway, method, target, *lines, body=b"", source="127.0.0.1"):
    """Sends a request head exactly as given, and returns the connection."""
    connection = connect(gateway.port, source)
    connection.sendall("\r\n".join([f"{method} {target} HTTP/1.1", "Host: 127.0.0.1", *lines, "", ""]).encode() + body)
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def join(near, far, bytes_per_second=None):
    """Copies both ways until either end closes."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1500 if bytes_per_second else 1 << 16):
                sink.sendall(data)
                time.sleep(len(data) / bytes_per_second if bytes_per_second else 0)
        shut_down([source, sink])

    with far:
        threading.Thread(target=copy, args=(far, near), daemon=True).start()
        copy(near, far)


def publish(world, gateway, origin, link=None, **settings):
    """Offers `origin` as the public service `app`, and returns its agent."""
    gateway.api("PUT", "services/app", {"public": True, **settings})
    return world.agent(gateway, "--expose", f"app={origin}", link=link)


def serve(world, gateway, handler, link=None, **settings):
    """Publishes a `Server`, and returns its agent."""
    return publish(world, gateway, world.keep(Server(handler)).url, link, **settings)


class Gate:
    """A handler for an `Origin` that answers with its name, but for `/hold` only once it is opened."""

    def __init__(self, name=b"done"):
        self.name, self.holding, self.opened = name, threading.Event(), threading.Event()

    def __call__(self, request):
        if request.target == "/hold":
            self.holding.set()
            self.opened.wait(60)
        return 200, self.name
