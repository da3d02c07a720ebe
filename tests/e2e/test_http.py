"""What works against an origin works through the relay: protocols, streaming, cancellation and framing."""

import hashlib
import http.client
import json
import os
import queue
import re
import socket
import ssl
import struct
import threading
import time
from pathlib import Path

import httpx
import pytest
from harness import Agent, make_certificate, wait_for
from websockets.sync import server as websocket_server
from wire import (
    CHUNKED,
    LAST_CHUNK,
    Server,
    begin,
    chunk,
    join,
    publish,
    read_to_end,
    read_until,
    response_on,
    serve,
    sized,
)


def echo_head(connection):
    connection.sendall(sized(read_until(connection)))


@pytest.mark.parametrize("tls", [False, True])
def test_http2_callers_reach_an_http1_origin(world, tls):
    gateway, origin = world.gateway(tls=tls), world.origin()
    publish(world, gateway, origin.url)
    body = os.urandom(1 << 20)
    with httpx.Client(
        http1=tls, http2=True, verify=ssl.create_default_context(cafile=gateway.ca), trust_env=False
    ) as c:
        for content in [body, iter([body[:9], body[9:]])]:
            headers = [("cookie", "a=1"), ("cookie", "b=2")]
            response = c.post(f"{gateway.url}/r/app/x?y=%2F", content=content, headers=headers, timeout=30)
            assert (response.http_version, response.content) == ("HTTP/2", body)
    assert [(r.target, r.headers.get_all("Cookie")) for r in origin.requests] == [("/x?y=%2F", ["a=1; b=2"])] * 2


def test_an_https_origin_is_trusted_only_with_its_ca(world, gateway, tmp_path):
    certificate, key = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    origin = world.keep(Server(lambda connection: echo_head(context.wrap_socket(connection, server_side=True))))
    url, token = f"https://127.0.0.1:{origin.port}", gateway.token("call:*")
    world.agent(gateway, "--expose", f"known={url},ca={certificate}", "--expose", f"unknown={url}")
    assert gateway.request("GET", "/r/known/x", token=token).body.startswith(b"GET /x ")
    assert gateway.request("GET", "/r/unknown/x", token=token).code == "service-offline"
    assert "certificate" in wait_for(lambda: gateway.api("GET", "services/unknown").get("origin_error"))


def test_an_h2c_origin_is_spoken_to_in_http2(world, gateway):
    script = """const server = require("http2").createServer((request, response) => {
        response.setHeader("seen", `${request.httpVersion} ${request.url}`);
        request.pipe(response);
    }).listen(0, "127.0.0.1", () => console.log(`ready address=:${server.address().port}`))"""
    publish(world, gateway, f"h2c://127.0.0.1:{world.program('node', '-e', script).logged_port('ready')}/base")
    body = os.urandom(1 << 20)
    response = gateway.request("POST", "/r/app/x?y", body)
    assert (response.headers["Seen"], response.body) == ("2.0 /base/x?y", body)


def test_a_unix_socket_can_be_an_origin(world, gateway, tmp_path):
    world.keep(Server(echo_head, socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX)))
    publish(world, gateway, f"unix:{tmp_path}/s:/base")
    assert gateway.request("GET", "/r/app/x").body.startswith(b"GET /base/x ")


@pytest.mark.parametrize(
    ("option", "host"), [("", "127.0.0.1:{port}"), (",host=erp.test", "erp.test"), (",host=preserve", "app.localhost")]
)
def test_the_origin_gets_its_base_path_and_the_chosen_host(world, gateway, option, host):
    origin = world.origin()
    publish(world, gateway, f"{origin.url}/v2/{option}")
    gateway.request("GET", "/orders?a=1", headers={"Host": "app.localhost"})
    assert [(r.target, r.headers["Host"]) for r in origin.requests] == [
        ("/v2/orders?a=1", host.format(port=origin.port))
    ]


def test_only_a_redirect_to_the_origin_itself_is_rewritten(world, gateway):
    origin = world.origin(lambda request: (302, b"", [("Location", request.headers["To"])]))
    publish(world, gateway, f"{origin.url}/base")
    for host, target, location, expected in [
        ("gw.test", "/r/app/", f"{origin.url}/base/in?a=1", "http://gw.test/r/app/in?a=1"),
        ("gw.test", "/r/app/", "/base/in", "/r/app/in"),
        ("app.localhost", "/", f"http://localhost:{origin.port}/base/in", "http://app.localhost/in"),
        ("app.localhost", "/", "https://login.test/base/in", "https://login.test/base/in"),
    ]:
        assert gateway.request("GET", target, headers={"Host": host, "To": location}).headers["Location"] == expected


def test_ranges_and_head_keep_their_lengths(world, gateway):
    def file(request):
        if request.headers["Range"] == "bytes=2-4":
            return 206, b"234", [("Content-Range", "bytes 2-4/10")]
        return (304, b"") if request.headers["If-None-Match"] else (200, b"0123456789")

    publish(world, gateway, world.origin(file).url)
    with httpx.Client(base_url=f"{gateway.url}/r/app", trust_env=False, timeout=30) as client:
        head, part = client.head("/"), client.get("/", headers={"Range": "bytes=2-4"})
        assert (head.headers["Content-Length"], head.content) == ("10", b"")
        assert (part.status_code, part.headers["Content-Range"], part.content) == (206, "bytes 2-4/10", b"234")
        assert client.get("/", headers={"If-None-Match": '"1"'}).status_code == 304
        assert client.get("/").content == b"0123456789"


def test_a_caller_that_expects_100_is_told_to_go_on_only_if_it_may_call(world, gateway):
    world.agent(gateway, "--expose", f"app={world.origin().url}")
    lines = ["Expect: 100-continue", "Content-Length: 5"]
    with begin(gateway, "PUT", "/r/app/", *lines) as caller:
        assert read_until(caller).startswith(b"HTTP/1.1 401")
    with begin(gateway, "PUT", "/r/app/", *lines, f"Authorization: Bearer {gateway.token('call:app')}") as caller:
        assert read_until(caller).startswith(b"HTTP/1.1 100")
        caller.sendall(b"hello")
        assert response_on(caller).read() == b"hello"


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_each_server_sent_event_arrives_before_the_next_is_written(world, gateway, method):
    events = queue.Queue()

    def stream(connection):
        read_until(connection)
        connection.sendall(CHUNKED.replace(b"OK", b"OK\r\nContent-Type: text/event-stream"))
        for event in iter(events.get, None):
            connection.sendall(chunk(event))
        connection.sendall(LAST_CHUNK)

    serve(world, gateway, stream)
    with begin(gateway, method, "/r/app/", "Content-Length: 0") as caller:
        response = response_on(caller)
        assert response.headers["Content-Type"] == "text/event-stream"
        for event in [b"data: 1\n\n", b"data: 2\n\n", b"data: 3\n\n"]:
            events.put(event)
            assert response.read(len(event)) == event
        events.put(None)
        assert response.read() == b""


def peak_memory(program):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{program.process.pid}/status").read_text())[1]) << 10


@pytest.mark.parametrize("is_sized", [True, False])
def test_large_bodies_pass_both_ways_in_bounded_memory(world, gateway, is_sized):
    block, blocks = os.urandom(1 << 20), 96
    framing = f"Content-Length: {blocks << 20}" if is_sized else "Transfer-Encoding: chunked"

    def send_body(connection):
        for _ in range(blocks):
            connection.sendall(block if is_sized else chunk(block))
        connection.sendall(b"" if is_sized else LAST_CHUNK)

    def mirror(connection):
        # A request's body is framed as a response's is, so the same parser can read it.
        read_until(connection, b"\r\n")
        upload = http.client.HTTPResponse(connection)
        upload._read_status = lambda: ("HTTP/1.1", 200, "OK")
        upload.begin()
        digest = hashlib.file_digest(upload, "sha256").hexdigest()
        connection.sendall(f"HTTP/1.1 200 OK\r\nSeen: {digest}\r\n{framing}\r\n\r\n".encode())
        send_body(connection)

    programs = [gateway, serve(world, gateway, mirror)]
    before, expected = [peak_memory(program) for program in programs], hashlib.sha256(block * blocks).hexdigest()
    with begin(gateway, "PUT", "/r/app/", framing) as caller:
        send_body(caller)
        response = response_on(caller)
        assert response.headers["Seen"] == hashlib.file_digest(response, "sha256").hexdigest() == expected
    assert all(peak_memory(program) - start < 64 << 20 for program, start in zip(programs, before, strict=True))


@pytest.mark.parametrize("culprit", ["origin", "agent"])
@pytest.mark.parametrize("start", [CHUNKED + chunk(b"half"), sized(b"halfmore")[:-4]], ids=["chunked", "sized"])
def test_a_response_that_is_cut_never_looks_complete(world, gateway, start, culprit):
    cut = threading.Event()
    agent = serve(world, gateway, lambda c: (read_until(c), c.sendall(start), cut.wait(60)))
    with begin(gateway, "GET", "/r/app/") as caller:
        response = response_on(caller)
        assert response.read(4) == b"half"
        cut.set() if culprit == "origin" else agent.kill()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()


@pytest.mark.parametrize("ending", [b"", b"zz\r\n" + LAST_CHUNK], ids=["hang-up", "bad-chunk"])
def test_an_upload_that_is_cut_never_looks_complete(world, gateway, ending):
    seen = queue.Queue()
    serve(world, gateway, lambda c: (seen.put(read_until(c, b"half")), seen.put(read_to_end(c))))
    with begin(gateway, "PUT", "/r/app/", "Transfer-Encoding: chunked", body=chunk(b"half")) as caller:
        assert b"chunked" in seen.get(timeout=30)
        caller.sendall(ending)
    assert seen.get(timeout=30).strip() == b""


def test_an_upload_may_take_longer_than_the_timeout(world, gateway):
    publish(world, gateway, world.origin().url, timeout="2s")
    with begin(gateway, "PUT", "/r/app/", "Content-Length: 12") as caller:
        for _ in range(12):
            time.sleep(0.25)
            caller.sendall(b"x")
        assert response_on(caller).read() == b"x" * 12


def test_only_the_services_own_timeout_limits_a_call(world):
    gateway = world.gateway("--head-timeout", "1s", "--hold-timeout", "1s", "--link-timeout", "2s")
    origin = world.origin(lambda _: (time.sleep(3), (200, b"late"))[1])
    publish(world, gateway, origin.url, timeout="120s")
    assert gateway.request("POST", "/r/app/").body == b"late"
    gateway.api("PUT", "services/app", {"timeout": 0.2})
    response = gateway.request("POST", "/r/app/")
    assert (response.status, response.code) == (504, "origin-timeout")


class Download:
    """An origin's handler that streams without end on `/big`, and answers anything else at once."""

    def __init__(self):
        self.sent, self.stalled = 0, threading.Event()

    def __call__(self, connection):
        if b" /big " not in read_until(connection):
            return connection.sendall(sized(b"small"))
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (1 << 40))
        connection.settimeout(0.5)
        while True:
            try:
                self.sent += connection.send(bytes(1 << 16))
            except TimeoutError:
                self.stalled.set()


@pytest.mark.parametrize("bytes_per_second", [None, 32_000], ids=["stalled-reader", "256-kbit-link"])
def test_a_large_download_holds_up_nothing_else(world, bytes_per_second):
    gateway, download, handler = world.gateway("--link-timeout", "4s"), Download(), world.origin()

    def slow_link(near):
        join(near, socket.create_connection(("127.0.0.1", gateway.port)), bytes_per_second)

    gateway.api("PUT", "queues/jobs")
    gateway.api("PUT", "services/app", {"public": True})
    flags = ["--expose", f"app={world.keep(Server(download)).url}", "--trigger", f"jobs={handler.url}"]
    link = world.keep(Server(slow_link)) if bytes_per_second else None
    agent = world.agent(gateway, *flags, "--link-timeout", "4s", link=link)
    with begin(gateway, "GET", "/r/app/big") as caller:
        assert read_until(caller).startswith(b"HTTP/1.1 200")
        assert download.stalled.wait(30)
        for _ in range(3):
            assert gateway.request("GET", "/r/app/small").body == b"small"
        gateway.api("POST", "queues/jobs/messages", b"job")
        wait_for(lambda: not any(gateway.api("GET", "queues/jobs")["counts"].values()), "the ack")
        assert (handler.bodies, agent.log.count(" connected gateway=")) == ([b"job"], 1)
        assert download.sent < 64 << 20


@pytest.mark.parametrize(
    ("start", "callers"), [(b"", 50), (CHUNKED + chunk(b"half"), 1000)], ids=["waiting", "reading"]
)
def test_callers_that_hang_up_close_the_origins_connections_and_leak_nothing(world, gateway, start, callers):
    opened, closed = queue.Queue(), queue.Queue()

    def hold(connection):
        read_until(connection)
        opened.put(connection.sendall(start))
        closed.put(read_to_end(connection))

    def descriptors():
        return sum(len(os.listdir(f"/proc/{program.process.pid}/fd")) for program in [gateway, agent])

    agent = serve(world, gateway, hold)
    before = descriptors()
    for _ in range(callers // 50):
        batch = [begin(gateway, "GET", "/r/app/") for _ in range(50)]
        for _ in batch:
            opened.get(timeout=30)
        for caller in batch:
            with caller:
                assert not start or read_until(caller, b"half\r\n")
        assert [closed.get(timeout=30) for _ in batch] == [b""] * 50
    wait_for(lambda: descriptors() <= before, "descriptors to be closed")


def test_ambiguous_framing_is_refused_and_never_reaches_the_origin(world, gateway):
    seen = []
    serve(world, gateway, lambda c: (seen.append(read_until(c, b"\r\n")), read_until(c), c.sendall(sized(b"ok"))))
    cases = {
        "two lengths": (["Content-Length: 5", "Content-Length: 6"], b"hello!"),
        "a list of lengths": (["Content-Length: 5, 6"], b"hello!"),
        "a signed length": (["Content-Length: +5"], b"hello"),
        "length, then chunks": (["Content-Length: 3", "Transfer-Encoding: chunked"], LAST_CHUNK),
        "chunks, then length": (["Transfer-Encoding: chunked", "Content-Length: 3"], LAST_CHUNK),
        "chunked is not last": (["Transfer-Encoding: chunked, gzip"], LAST_CHUNK),
        "chunked twice": (["Transfer-Encoding: chunked", "Transfer-Encoding: chunked"], LAST_CHUNK),
        "a coding that would be lost": (["Transfer-Encoding: gzip, chunked"], LAST_CHUNK),
        "a space before the colon": (["Transfer-Encoding : chunked"], LAST_CHUNK),
        "a folded line": (["Transfer-Encoding:", " chunked"], LAST_CHUNK),
        "a bad chunk size": (["Transfer-Encoding: chunked"], b"zz\r\nhello\r\n" + LAST_CHUNK),
        "a huge chunk size": (["Transfer-Encoding: chunked"], b"f" * 17 + b"\r\nhello\r\n" + LAST_CHUNK),
        "an overlong chunk": (["Transfer-Encoding: chunked"], b"2\r\nhello\r\n" + LAST_CHUNK),
    }
    statuses = {}
    for name, (lines, body) in cases.items():
        with begin(gateway, "POST", "/r/app/bad", *lines, body=body) as caller:
            statuses[name] = response_on(caller).status
    assert {name: status for name, status in statuses.items() if status not in (400, 501)} == {}
    assert gateway.request("GET", "/r/app/good").body == b"ok"
    assert seen == [b"GET /good HTTP/1.1\r\n"]


def test_a_gateway_cannot_make_an_agent_connect_elsewhere(world):
    origin, bystander, tunnels, done = world.origin(), world.keep(Server(echo_head)), queue.Queue(), threading.Event()
    elsewhere, reply, reset, control, end = f"127.0.0.1:{bystander.port}", 2, 5, 10, 0x80

    def send(kind, stream, payload):
        tunnel.send(struct.pack(">II", kind << 24 | len(payload), stream) + payload)

    def call(stream, service, method, target, headers):
        """Returns the kind of frame that answers it."""
        fields = [struct.pack(">I", len(text)) + text.encode() for text in [service, method, target, *sum(headers, ())]]
        send(1 | end, stream, b"".join([b"\x01", *fields[:3], struct.pack(">H", len(headers)), *fields[3:]]))
        while True:
            message = tunnel.recv(30)
            while message:
                word, about = struct.unpack(">II", message[:8])
                if about == stream and word >> 24 & ~end in (reply, reset):
                    return word >> 24 & ~end
                message = message[8 + (word & 0xFFFFFF) :]

    mock = websocket_server.serve(
        lambda t: (tunnels.put(t), done.wait(60)), "127.0.0.1", 0, subprotocols=["postern.v1"]
    )
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    world.exits.callback(mock.shutdown)
    world.exits.callback(done.set)
    url = f"http://127.0.0.1:{mock.socket.getsockname()[1]}"
    agent = world.keep(Agent(world.new_folder("agent"), url, "token", "--expose", f"app={origin.url}/base")).start()
    tunnel = tunnels.get(timeout=30)
    limits = {"message_bytes": "1MiB", "batch_messages": 1, "batch_bytes": "1MiB", "call_bytes": "1MiB"}
    welcome = {"type": "welcome", "version": "0", "subject": "site", "rights": ["listen:*"], "limits": limits}
    send(control, 0, json.dumps(welcome).encode())
    agent.wait_until_connected()

    calls = [
        (reset, elsewhere, "GET", "/", []),
        (reset, "app", "GET", f"http://{elsewhere}/", []),
        (reset, "app", "GET", f"@{elsewhere}/", []),
        (reset, "app", "CONNECT", elsewhere, []),
        (reset, "app", "CONNECT", "/", [("host", elsewhere)]),
        (reset, "app", "GET", "/%2e%2e/secret", []),
        (reply, "app", "GET", f"//{elsewhere}/", []),
        (reply, "app", "GET", "/", [("host", elsewhere), ("x-forwarded-host", elsewhere)]),
    ]
    for number, (expected, *request) in enumerate(calls, 1):
        assert call(2 * number, *request) == expected, request
    assert [request.target for request in origin.requests] == [f"/base//{elsewhere}/", "/base/"]
    assert not bystander.connections
