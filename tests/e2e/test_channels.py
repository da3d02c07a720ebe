"""Live broadcast, heard by server-sent events and by WebSocket."""

import base64
import http.client
import json
from contextlib import suppress

import pytest
from harness import wait_for
from queue_client import refused
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


class Events:
    def __init__(self, gateway, channel, token, headers=None):
        self.connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=30)
        headers = {"Authorization": f"Bearer {token}"} | (headers or {})
        self.connection.request("GET", f"/v1/channels/{channel}", headers=headers)
        self.response = self.connection.getresponse()
        assert (self.response.status, self.response.headers["Content-Type"]) == (200, "text/event-stream")

    def event(self):
        """The fields of the next event, or None at the end of the stream."""
        fields = {}
        with suppress(http.client.IncompleteRead, ConnectionResetError):
            for line in self.response:
                name, _, value = line.decode().removesuffix("\n").partition(": ")
                if name == "data" and name in fields:
                    fields[name] += f"\n{value}"
                elif name in ("data", "id", "event"):
                    fields[name] = value
                elif line == b"\n" and fields:
                    return fields

    def hear(self):
        """The next body, or None once the listener has been cut off."""
        event = self.event()
        if event and event.get("event") != "missed":
            return base64.b64decode(event["data"]) if event.get("event") == "base64" else event["data"].encode()

    def close(self):
        self.response.close()
        self.connection.close()


class Socket:
    def __init__(self, gateway, channel, token):
        url, headers = f"ws://127.0.0.1:{gateway.port}/v1/channels/{channel}", {"Authorization": f"Bearer {token}"}
        options = {"proxy": None, "max_size": None, "max_queue": 1, "ping_interval": None, "close_timeout": 1}
        self.socket = connect(url, additional_headers=headers, **options).__enter__()

    def hear(self):
        with suppress(ConnectionClosed):
            return self.socket.recv(30, decode=False)

    def close(self):
        self.socket.close()


@pytest.fixture(params=[Events, Socket])
def listen(request, world, gateway):
    return lambda channel, token=None: world.keep(request.param(gateway, channel, token or gateway.admin_token))


def broadcast(gateway, channel, body):
    return gateway.api("POST", f"channels/{channel}", body)["receivers"]


def test_listeners_hear_every_byte_in_order_and_nothing_from_before(gateway, listen):
    assert broadcast(gateway, "news", "unheard") == 0
    listeners = [listen("news"), listen("news")]
    sent = [b"plain", b"", b" two\n\nlines\n", b"a\r\nevent: missed", "żółw".encode(), bytes(range(256))]
    assert [broadcast(gateway, "news", body) for body in sent] == [2] * len(sent)
    for listener in listeners:
        assert [listener.hear() for _ in sent] == sent


def test_names_are_exact_and_only_a_star_is_special(gateway, listen):
    exact, pattern, literal = listen("cache:User:1"), listen("cache:*:1"), listen("a%3F%5Bb%5D*")
    names = ["cache:user:1", "cache:User:10", "cache:User:1", "axb", "a%3F%5Bb%5D%2Fc"]
    assert [broadcast(gateway, name, name) for name in names] == [1, 0, 2, 0, 1]
    assert exact.hear() == b"cache:User:1"
    assert [pattern.hear(), pattern.hear()] == [b"cache:user:1", b"cache:User:1"]
    assert literal.hear() == names[-1].encode()


def test_an_envelope_tells_which_channel_spoke(gateway, listen):
    listener = listen("*?envelope=true")
    broadcast(gateway, "a", "text"), broadcast(gateway, "b", b"\xff")
    assert json.loads(listener.hear()) == {"channel": "a", "body": "text"}
    assert json.loads(listener.hear()) == {"channel": "b", "body_base64": "/w=="}


def test_a_slow_listener_is_cut_off_and_the_others_miss_nothing(gateway, listen):
    slow, quick, sent = listen("news"), listen("news"), []
    receivers = 2
    while receivers == 2:
        assert len(sent) < 200, "the slow listener was never dropped"
        sent.append(b"%d" % len(sent))
        body = sent[-1].ljust(1 << 20)
        receivers = broadcast(gateway, "news", body)
        assert quick.hear() == body
    heard = [body.strip() for body in iter(slow.hear, None)]
    assert heard == sent[: len(heard)] and len(heard) < len(sent)


def test_a_listener_that_left_is_no_longer_counted(gateway, listen):
    listen("news").close()
    wait_for(lambda: broadcast(gateway, "news", "anyone?") == 0, "the listener to be forgotten")


def test_revocation_ends_that_stream_alone(gateway, listen):
    issued = gateway.api("POST", "tokens", {"subject": "ann", "allow": ["receive:news"]})
    revoked, other = listen("news", issued["token"]), listen("news")
    gateway.api("DELETE", f"tokens/{issued['id']}")
    assert revoked.hear() is None
    broadcast(gateway, "news", "secret")
    assert (revoked.hear(), other.hear()) == (None, b"secret")


def test_expiry_ends_the_stream(gateway, listen):
    assert listen("news", gateway.token("receive:news", ttl="3s")).hear() is None


def test_a_stopping_gateway_ends_the_stream(gateway, listen):
    listener = listen("news")
    gateway.stop()
    assert listener.hear() is None


def test_an_event_source_that_reconnects_is_told_it_may_have_missed_some(world, gateway):
    first = world.keep(Events(gateway, "news", gateway.admin_token))
    broadcast(gateway, "news", "one")
    back = world.keep(Events(gateway, "news", gateway.admin_token, {"Last-Event-ID": first.event()["id"]}))
    assert back.event()["event"] == "missed"
    broadcast(gateway, "news", "two")
    assert back.hear() == b"two"


def test_a_pattern_must_lie_within_the_rights_of_the_token(world, gateway):
    token = gateway.token("receive:shop:*", "send:shop:1")
    for method, channel in [("GET", "*"), ("GET", "shop*"), ("GET", "bank:1"), ("POST", "shop:2")]:
        refused(gateway.request(method, f"/v1/channels/{channel}", token=token), 403)
    refused(gateway.request("GET", "/v1/channels/shop:1"), 401)
    listener = world.keep(Events(gateway, "shop:1*", token))
    assert gateway.request("POST", "/v1/channels/shop:1", "open", token=token).json == {"receivers": 1}
    assert listener.hear() == b"open"


def test_oversized_bodies_and_names_are_refused(gateway):
    refused(gateway.request("POST", "/v1/channels/news", "x" * (2**20 + 1), token=gateway.admin_token), 413)
    for method in ["GET", "POST"]:
        response = gateway.request(method, f"/v1/channels/{'x' * 2000}", token=gateway.admin_token)
        assert response.status in (400, 413) and "1,024 bytes" in response.json["detail"]
