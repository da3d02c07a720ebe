"""One load generator for Postern's HTTP API and for Redis, so that both pay the same for their client.

A client is a generator that yields (request, parse) and is sent the parsed reply. `parse` returns None until the
reply is whole. Requests are built beforehand, and replies are searched for what is needed, never decoded.
"""

import base64
import itertools
import json
import random
import re
import select
import socket
import struct
import time
from contextlib import ExitStack
from dataclasses import dataclass

BODY_BYTES = 1024
PATIENCE = 120
# Random, and together longer than a compressor's window, so that the disk figures are not flattered.
BODIES = [base64.urlsafe_b64encode(random.Random(seed).randbytes(BODY_BYTES * 3 // 4)) for seed in range(1000)]
# In a message's fields, this becomes the number of its batch.
BATCH_NUMBER = "########"

CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.I)
# The `.{n}` steps over a body without looking at it.
LEASE = re.compile(rb'"lease":("\w+").{%d}' % BODY_BYTES, re.S)
ENTRY_ID = re.compile(rb"\*2\r\n(\$\d+\r\n\d+-\d+\r\n)\*2\r\n\$1\r\nb\r\n\$\d+\r\n.{%d}\r\n" % BODY_BYTES, re.S)
ENTRIES_HEAD = re.compile(rb"(?::(\d+)\r\n)?\*1\r\n\*2\r\n\$\d+\r\n[\w-]+\r\n\*(\d+)\r\n")


def connect(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Python's own timeout would cost a poll before every call.
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", PATIENCE, 0))
    return connection


def drive(port, clients):
    """Runs each client to its end on a connection of its own. Returns the seconds that each request took."""
    waiting, latencies, clock = {}, [], time.perf_counter
    space = memoryview(bytearray(1 << 20))

    def advance(connection, client, reply):
        try:
            request, parse = client.send(reply)
        except StopIteration:
            waiting.pop(connection.fileno(), None)
        else:
            waiting[connection.fileno()] = (connection, client, parse, clock(), bytearray())
            connection.sendall(request)

    with ExitStack() as exits:
        poller = exits.enter_context(select.epoll())
        for connection, client in [(exits.enter_context(connect(port)), client) for client in clients]:
            poller.register(connection, select.EPOLLIN)
            advance(connection, client, None)
        while waiting:
            events = poller.poll(PATIENCE)
            assert events, f"no reply for {PATIENCE} s"
            for descriptor, _ in events:
                connection, client, parse, began, data = waiting[descriptor]
                size = connection.recv_into(space)
                assert size, "the server closed a connection"
                data += space[:size]
                if (reply := parse(data)) is not None:
                    latencies.append(clock() - began)
                    advance(connection, client, reply)
    return latencies


@dataclass
class Budget:
    """The messages that a group of clients has yet to send or receive."""

    left: int

    def take(self, most):
        taken = min(most, self.left)
        self.left -= taken
        return taken


def http_reply(data):
    head = data.find(b"\r\n\r\n")
    if head < 0 or len(data) < head + 4 + int(CONTENT_LENGTH.search(data, 0, head)[1]):
        return None
    assert data.startswith(b"HTTP/1.1 20"), bytes(data[:1000])
    return data


class Postern:
    def __init__(self, gateway):
        self.server, self.port = gateway, gateway.port
        self.token = gateway.token("send:*", "receive:*", "manage:*")

    def head(self, method, path):
        start = f"{method} /v1/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.token}\r\n"
        return start.encode() + b"Content-Length: %d\r\n\r\n"

    def request(self, method, path, body=b""):
        return self.head(method, path) % len(body) + body

    def create(self, queue):
        self.server.api("PUT", f"queues/{queue}", {"max_bytes": "1000GiB"})

    def counts(self, queue):
        return self.server.api("GET", f"queues/{queue}")["counts"]

    def putters(self, paths, connections):
        paths = iter(paths)

        def putter():
            for path in paths:
                yield self.request("PUT", path), http_reply

        return [putter() for _ in range(connections)]

    def senders(self, name, count, batch, connections, fields=lambda place: {}, kind="queues"):
        """`fields(place)` gives the options of the message at that place in each batch."""

        def template(size):
            messages = [{"body": BODIES[place].decode(), **fields(place)} for place in range(size)]
            body = json.dumps({"messages": messages}, separators=(",", ":")).encode()
            return self.request("POST", f"{kind}/{name}/batch", body).split(BATCH_NUMBER.encode())

        def batch_sender():
            while size := budget.take(batch):
                yield (b"%08d" % next(numbers)).join(templates[size]), http_reply

        def single_sender():
            while budget.take(1):
                yield next(singles), http_reply

        budget, numbers = Budget(count), itertools.count()
        templates = {size: template(size) for size in (batch, count % batch)}
        singles = itertools.cycle([self.request("POST", f"{kind}/{name}/messages", body) for body in BODIES])
        return [single_sender() if batch == 1 else batch_sender() for _ in range(connections)]

    def receivers(self, queue, count, batch, connections, abandon_one_in=None):
        """Each request acknowledges what the one before it received."""
        budget, seen = Budget(count), 0
        receive = self.head("POST", f"queues/{queue}/receive")

        def receiver():
            nonlocal seen
            leases = []
            while size := budget.take(batch):
                body = b'{"max":%d,"lease":"1d","ack":[%s]}' % (size, b",".join(leases))
                reply = yield receive % len(body) + body, http_reply
                leases = LEASE.findall(reply)
                assert leases and reply.endswith(b"}]}"), f"no messages, or lost leases: {bytes(reply[-300:])}"
                budget.left += size - len(leases)
                if abandon_one_in:
                    first = -seen % abandon_one_in
                    seen += len(leases)
                    del leases[first::abandon_one_in]
            if leases:
                body = b'{"leases":[%s]}' % b",".join(leases)
                reply = yield self.request("POST", f"queues/{queue}/ack", body), http_reply
                assert reply.endswith(b'{"lost":[]}'), bytes(reply)

        return [receiver() for _ in range(connections)]


def bulk(word):
    word = word if isinstance(word, bytes) else str(word).encode()
    return b"$%d\r\n%s\r\n" % (len(word), word)


def command(*words):
    return b"*%d\r\n" % len(words) + b"".join(map(bulk, words))


def redis_lines(count):
    def parse(data):
        assert not data.startswith(b"-"), bytes(data[:1000])
        return data if data.count(b"\n") >= count else None

    return parse


def redis_entries(data):
    """From the replies to an optional XACK and an XREADGROUP: how many were acknowledged, and the new ids."""
    head = ENTRIES_HEAD.match(data)
    if not head:
        assert not re.match(rb"(:\d+\r\n)?\*?-", data), f"no messages, or an error: {bytes(data[:300])}"
        return None
    if len(data) < int(head[2]) * BODY_BYTES:
        return None
    ids = ENTRY_ID.findall(data, head.end())
    return (int(head[1] or 0), ids) if len(ids) == int(head[2]) else None


class Redis:
    """Streams as a queue. A batch is a pipeline, and entries are acknowledged but not deleted: the cheapest way."""

    def __init__(self, server, port):
        self.server, self.port = server, port

    def ask(self, *words):
        with connect(self.port) as connection, connection.makefile("rb") as replies:
            connection.sendall(command(*words))
            line = replies.readline()
            assert not line.startswith(b"-"), line
            return replies.readline() if line.startswith(b"*") else line

    def create(self, stream):
        self.ask("XGROUP", "CREATE", stream, "all", 0, "MKSTREAM")

    def length(self, stream):
        return int(self.ask("XLEN", stream)[1:])

    def pending(self, stream):
        return int(self.ask("XPENDING", stream, "all")[1:])

    def senders(self, stream, count, batch, connections):
        budget, adds = Budget(count), [command("XADD", stream, "*", "b", body) for body in BODIES]
        batches = {size: (b"".join(adds[:size]), redis_lines(2 * size)) for size in (batch, count % batch)}
        singles = itertools.cycle([(add, redis_lines(2)) for add in adds])

        def sender():
            while size := budget.take(batch):
                yield next(singles) if batch == 1 else batches[size]

        return [sender() for _ in range(connections)]

    def receivers(self, stream, count, batch, connections):
        budget, ack_words = Budget(count), bulk("XACK") + bulk(stream) + bulk("all")

        def ack(ids):
            return b"*%d\r\n%s%s" % (3 + len(ids), ack_words, b"".join(ids)) if ids else b""

        def receiver(name):
            def read(size):
                return command("XREADGROUP", "GROUP", "all", name, "COUNT", size, "STREAMS", stream, ">")

            ids, read_batch = [], read(batch)
            while size := budget.take(batch):
                acknowledged, fresh = yield ack(ids) + (read_batch if size == batch else read(size)), redis_entries
                assert (acknowledged, len(fresh)) == (len(ids), size)
                ids = fresh
            if ids:
                assert (yield ack(ids), redis_lines(1)) == b":%d\r\n" % len(ids)

        return [receiver(name) for name in range(connections)]
