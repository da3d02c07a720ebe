"""A site as its local programs see it: an agent's local API and Redis door, behind a link that can be cut."""

import http.client
import socket

from harness import request, wait_for


class Site:
    def __init__(self, world, gateway, *flags, token=None, online=True, link=None, secret=None):
        self.link, self.secret = link or world.link(gateway), secret
        self.port, self.redis_port = world.port(), world.port()
        flags = ["--listen", self.port, "--redis-listen", self.redis_port, *flags]
        if secret:
            path = world.new_folder("secret")
            path.write_text(secret + "\n")
            flags += ["--listen-secret-file", path]
        if not online:
            self.link.cut()
        self.agent = world.agent(gateway, *flags, token=token, link=self.link, wait=False)
        self._wait_until_listening()
        if online:
            self.mend()

    def _wait_until_listening(self):
        self.agent.logged_port("serving the local API")
        self.agent.logged_port("serving Redis pub/sub")

    def start(self):
        self.agent.start()
        self._wait_until_listening()

    def request(self, method, target, body=None, **options):
        return request(self.port, method, target, body, **({"token": self.secret} | options))

    def cut(self):
        self.link.cut()
        wait_for(lambda: self.request("GET", "/readyz").status == 503, "the agent to miss its link")

    def mend(self):
        self.link.mend()
        wait_for(lambda: self.request("GET", "/readyz").status == 200, "the agent to connect")

    @property
    def outbox(self):
        return self.request("GET", "/v1/outbox").json

    def wait_until_drained(self, timeout=30):
        wait_for(lambda: self.outbox["waiting"] == 0, "the outbox to drain", timeout)


def take_all(gateway, queue, batch=1000):
    """Empties a queue, and returns the bodies."""
    bodies, leases = [], []
    while messages := gateway.api("POST", f"queues/{queue}/receive", {"max": batch, "ack": leases})["messages"]:
        bodies += [message["body"] for message in messages]
        leases = [message["lease"] for message in messages]
    return bodies


class RedisError(str):
    """An error reply."""


class Push(list):
    """A RESP3 push."""


class Resp:
    """A bare Redis connection, which never reconnects and hides nothing."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.file = self.socket.makefile("rb")

    def send(self, *commands):
        wire = b""
        for command in commands:
            words = [word.encode() if isinstance(word, str) else word for word in command]
            wire += b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
        self.socket.sendall(wire)

    def call(self, *command):
        self.send(command)
        return self.read()

    def read(self):
        """The next reply. Raises EOFError once the server has closed the connection."""
        try:
            line = self.file.readline()
        except ConnectionResetError:
            line = b""
        match line[:1], line[1:-2].decode():
            case b"", _:
                raise EOFError
            case b"+", text:
                return text
            case b"-", text:
                return RedisError(text)
            case b":", number:
                return int(number)
            case (b"_", "") | (b"$", "-1"):
                return None
            case b"$", length:
                return self.file.read(int(length) + 2)[:-2]
            case b"*", count:
                return [self.read() for _ in range(int(count))]
            case b">", count:
                return Push(self.read() for _ in range(int(count)))
            case b"%", count:
                return {self.read(): self.read() for _ in range(int(count))}
        raise AssertionError(f"not RESP: {line}")

    def read_to_end(self):
        replies = []
        try:
            while True:
                replies.append(self.read())
        except EOFError:
            return replies

    def subscribe(self, name, command="subscribe"):
        assert self.call(command, name)[:2] == [command.encode(), name.encode()]
        return self

    def close(self):
        self.file.close()
        self.socket.close()


class Events:
    """A listener by server-sent events."""

    def __init__(self, port, channel, token=None):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection.request("GET", f"/v1/channels/{channel}", headers=headers)
        self.response = self.connection.getresponse()
        assert self.response.status == 200

    def read(self):
        """The next event's fields."""
        fields = {}
        for line in self.response:
            name, _, value = line.decode().rstrip("\n").partition(": ")
            if fields and not name:
                return fields
            if name.strip(":"):
                fields[name] = value
        raise EOFError

    def close(self):
        self.connection.close()
