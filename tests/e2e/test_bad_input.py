"""Bad flags, files, frames and requests get an error that names the cause, and cost nobody else anything."""

import json
import socket
import struct

import pytest
from harness import BINARIES, run
from shop import Shop
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

ANY_PORTS = ["--listen", 0, "--admin-listen", 0]
OPEN, DATA, PING, PONG, CONTROL = 1, 3, 8, 9, 10


def refusal(folder, program, *arguments, **options):
    done = run(program, *arguments, check=False, cwd=folder, **options)
    assert done.returncode in (1, 2), done
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lisen", "0"], "--lisen"),
        (["--redis-listen", "127.0.0.1:99999"], "--redis-listen"),
        (["--link-timeout", "soon"], "--link-timeout"),
        (["--link-timeout", "0s"], "--link-timeout"),
        (["--link-grace", "99999999999999999999d"], "--link-grace"),
        (["--max-call-bytes", "lots"], "--max-call-bytes"),
        (["--max-head-bytes", "1"], "--max-head-bytes"),
        (["--threads", "0"], "--threads"),
        (["--log-level", "loud"], "--log-level"),
        (["--public-url", "ftp://localhost"], "--public-url"),
        (["--tls-cert", "text"], "--tls-key"),
        (["--tls-cert", "absent.pem", "--tls-key", "absent.pem"], "absent.pem"),
        (["--tls-cert", "plain.txt", "--tls-key", "plain.txt"], "plain.txt"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--data", "plain.txt"], "plain.txt"),
    ],
    ids=str,
)
def test_the_gateway_names_a_bad_flag(tmp_path, flags, cause):
    (tmp_path / "plain.txt").write_text("hello")

    assert cause in refusal(tmp_path, "postern", "serve", *ANY_PORTS, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--token"),
        (["--token", "two words"], "spaces"),
        (["--token-file", "absent.token"], "absent.token"),
        (["--token-file", "blank.txt"], "blank.txt is empty"),
        (["--token", "t", "--token-file", "blank.txt"], "--token-file"),
        (["--token", "t", "--ca", "blank.txt"], "blank.txt"),
        (["--token", "t", "--threads", "0"], "--threads"),
        (["--token", "t", "--link-timeout", "0s"], "--link-timeout"),
        (["--token", "t", "--expose", "erp"], "NAME=URL"),
        (["--token", "t", "--expose", "bad name=PORT"], "bad name"),
        (["--token", "t", "--expose", "erp=ftp://127.0.0.1:PORT"], "ftp"),
        (["--token", "t", "--expose", "erp=PORT,colour=red"], "colour"),
        (["--token", "t", "--expose", "erp=PORT", "--expose", "ERP=PORT"], "erp"),
    ],
    ids=str,
)
def test_the_agent_names_a_bad_flag(world, flags, cause):
    (world.folder / "blank.txt").write_text("\n")
    port = str(world.port())
    flags = ["--gateway", f"https://127.0.0.1:{port}", *(flag.replace("PORT", port) for flag in flags)]

    assert cause in refusal(world.folder, "postern-agent", *flags)


def test_a_bad_variable_is_named(tmp_path):
    error = refusal(tmp_path, "postern", "serve", *ANY_PORTS, env={"POSTERN_LINK_GRACE": "soon"})

    assert "soon" in error and "link-grace" in error.lower().replace("_", "-")


@pytest.mark.parametrize("command", ["serve", "check"])
@pytest.mark.parametrize(
    ("text", "causes"),
    [
        (b'\nlink_timeot = "5s"', ["line 2", "link_timeot"]),
        (b'\r\n\r\nlink_timeout = "soon"\r\n', ["line 3", "link_timeout"]),
        (b"[queues.jobs", ["line 1"]),
        (b"\n# caf\xe9\n", ["line 2", "UTF-8"]),
        ("threads = 1".encode("utf-16-le"), ["UTF-8"]),
        (b"[queues.jobs]\nleese = 5", ["jobs", "leese"]),
        (b"[queues.jobs]\nmax_attempts = 0", ["jobs", "max_attempts"]),
        (b'[queues."no spaces"]', ["no spaces"]),
        (b'[services.erp]\noffline = "maybe"', ["erp", "offline"]),
        (b"[queues.news]\n[topics.news]", ["news"]),
    ],
    ids=repr,
)
def test_a_bad_config_file_is_named_with_the_place(tmp_path, command, text, causes):
    (tmp_path / "bad.toml").write_bytes(text)

    error = refusal(tmp_path, "postern", command, *ANY_PORTS, "--config", "bad.toml")

    assert [cause for cause in ["bad.toml", *causes] if cause not in error] == [], error


def test_a_syntax_error_does_not_quote_the_secret_on_its_line(tmp_path):
    (tmp_path / "agent.toml").write_text('token = "hunter2')

    error = refusal(tmp_path, "postern-agent", "--config", "agent.toml")

    assert "line 1" in error and "hunter2" not in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_config_and_token_files_work_as_windows_saves_them(world, encoding):
    def save(name, *lines):
        text = ("\ufeff" if "16" in encoding else "") + "".join(f"{line}\r\n" for line in lines)
        (world.folder / name).write_bytes(text.encode(encoding))
        return world.folder / name

    gateway = world.gateway("--config", save("gateway.toml", "# caf\xe9", "[services.shop]", "public = true"))
    token = save("site.token", gateway.token("listen:shop"))
    lines = [f'gateway = "{gateway.url}"', f'token_file = "{token}"', f'expose = ["shop={world.origin().url}"]']
    world.program(BINARIES / "postern-agent", "--config", save("agent.toml", *lines))

    gateway.wait_for_service("shop")
    assert gateway.request("POST", "/r/shop/", b"hello").body == b"hello"


@pytest.mark.parametrize("flag", ["--listen", "--admin-listen", "--redis-listen"])
def test_the_gateway_takes_plain_text_off_loopback_only_when_told_to(tmp_path, flag):
    flags = [f"{name}={value}" for name, value in {"--listen": 0, "--admin-listen": 0, flag: "0.0.0.0:0"}.items()]

    for command in ["check", "serve"]:
        error = refusal(tmp_path, "postern", command, *flags)
        assert flag in error and "--insecure-plaintext" in error
    run("postern", "check", *flags, "--insecure-plaintext", cwd=tmp_path)


def test_clients_refuse_to_send_a_token_in_clear_off_loopback(world, gateway):
    # Not a loopback address, though a connection to it would reach only this test's gateway.
    url, token = f"http://0.0.0.0:{gateway.port}", gateway.admin_token

    assert "--insecure-plaintext" in refusal(world.folder, "postern-agent", "--gateway", url, "--token", token)
    assert "--insecure-plaintext" in refusal(world.folder, "postern", "status", "--url", url, "--token", token)


def test_a_second_process_is_refused_a_data_folder_or_a_port_that_is_in_use(world):
    shop = Shop(world)
    gateway, agent, call = shop.gateway, shop.connect().agent, shop.store(b"kept", headers={"Prefer": "respond-async"})

    error = refusal(world.folder, "postern", "serve", *ANY_PORTS, "--data", gateway.data)
    assert str(gateway.data) in error and "another" in error
    error = refusal(world.folder, "postern-agent", *agent.command[1:])
    assert str(agent.data) in error and "another" in error
    error = refusal(world.folder, "postern", "serve", "--listen", gateway.port, "--admin-listen", 0)
    assert str(gateway.port) in error and "in use" in error

    assert shop.response(call).body == b"kept"
    gateway.cli("status")


def frame(kind, stream=0, payload=b""):
    return struct.pack(">II", kind << 24 | len(payload), stream) + payload


def open_tunnel(gateway, subprotocol="postern.v1"):
    headers = {"Authorization": f"Bearer {gateway.admin_token}"}
    url = f"ws://127.0.0.1:{gateway.port}/v1/tunnel"
    return connect(url, additional_headers=headers, subprotocols=[subprotocol], proxy=None, close_timeout=1)


def next_frame(tunnel, wanted):
    """The payload of the next frame of this kind."""
    while True:
        message = tunnel.recv(30)
        while message:
            end = 8 + int.from_bytes(message[1:4])
            if message[0] & 0x7F == wanted:
                return message[8:end]
            message = message[end:]


def greet(tunnel):
    hello = {"type": "hello", "version": "0", "instance": "by-hand", "services": []}
    tunnel.send(frame(CONTROL, 0, json.dumps(hello).encode()))
    assert json.loads(next_frame(tunnel, CONTROL))["type"] == "welcome"


def test_a_malformed_frame_closes_only_its_own_tunnel_and_says_why(world):
    shop = Shop(world).connect()
    for message, cause in [
        ("hello", "text message"),
        (b"\x03\x00\x00", "cut short"),
        (frame(DATA, 1, b"four")[:-1], "longer than its message"),
        (frame(PING, 0, b"short"), "ping"),
        (frame(PONG), "pong"),
        (frame(OPEN, 0), "not its to use"),
        (frame(OPEN, 1) + frame(OPEN, 2), "not its to use"),
        (frame(CONTROL, 0, b"{"), "control message"),
        (frame(CONTROL, 0, b"[" * 100_000), "control message"),
    ]:
        with open_tunnel(shop.gateway) as tunnel, pytest.raises(ConnectionClosed) as closed:
            greet(tunnel)
            tunnel.send(message)
            next_frame(tunnel, None)
        assert closed.value.rcvd and cause in closed.value.rcvd.reason, message[:20]

    with open_tunnel(shop.gateway) as tunnel, pytest.raises(ConnectionClosed):
        tunnel.send(frame(DATA, 1, bytes(2 << 20)))
        next_frame(tunnel, None)

    assert shop.call(body=b"still here").body == b"still here"
    assert shop.agent.log.count(" connected gateway=") == 1


def test_frames_from_a_newer_peer_are_skipped(gateway):
    with open_tunnel(gateway) as tunnel:
        greet(tunnel)
        tunnel.send(frame(99, 0, b"?") + frame(CONTROL, 0, b'{"type":"novelty"}') + frame(DATA, 7, b"late"))
        tunnel.send(frame(PING, 0, b"12345678"))

        assert next_frame(tunnel, PONG) == b"12345678"


def test_another_version_of_the_tunnel_protocol_is_told_which_is_spoken(gateway):
    with pytest.raises(InvalidStatus) as refused, open_tunnel(gateway, "postern.v0"):
        pass

    assert refused.value.response.status_code == 400 and b"postern.v1" in refused.value.response.body


def exchange(port, sent, hang_up=False):
    """Sends bytes, and returns the first line of the answer."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(sent)
        if hang_up:
            connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").readline()


def test_a_head_over_the_limit_gets_431_and_one_under_it_is_relayed(world):
    # Offline at first, since the origin has a 431 of its own.
    shop = Shop(world)
    for size in [66_000, 100_000]:
        assert shop.call(headers={"X-Big": "x" * size}).status == 431, size
    assert shop.holds_nothing()

    assert shop.connect().call(headers={"X-Big": "x" * 60_000}).status == 200


def test_a_head_that_arrives_too_slowly_gets_408(world):
    gateway = world.gateway("--head-timeout", "1s")

    assert exchange(gateway.port, b"POST /r/shop/ HTTP/1.1\r\nHost: localhost\r\n").startswith(b"HTTP/1.1 408")


def test_a_malformed_or_unfinished_request_is_never_stored(world):
    shop = Shop(world)
    head = f"POST /r/shop/ HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {shop.token}\r\n".encode()

    for sent in [
        b"\x16\x03\x01 not HTTP\r\n\r\n",
        head + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        head + b"Content-Length: -1\r\n\r\n",
        head + b"Bad Name: x\r\n\r\n",
        head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ]:
        assert exchange(shop.gateway.port, sent).startswith(b"HTTP/1.1 400"), sent[-40:]
    for rest in [b"Content-Length: 10\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"]:
        assert not exchange(shop.gateway.port, head + rest, hang_up=True).startswith(b"HTTP/1.1 2")

    assert shop.holds_nothing()


def test_a_bad_api_request_gets_a_problem_document_that_names_the_cause(gateway):
    for method, path, body, cause in [
        ("PUT", "services/erp", {"timout": "1s"}, "timout"),
        ("PUT", "services/erp", {"timeout": "soon"}, "timeout"),
        ("PUT", "services/erp", b'{"public":', "line 1"),
        ("PUT", "services/no%20spaces", None, "no spaces"),
        ("POST", "tokens", {"subject": "ann", "allow": ["fly:*"]}, "fly"),
        ("POST", "tokens", {"allow": ["call:*"]}, "subject"),
        ("POST", "tokens", {"subject": "a\r\nb", "allow": ["call:*"]}, "subject"),
        ("GET", "calls/any?wait=soon", None, "wait"),
    ]:
        response = gateway.request(method, f"/v1/{path}", body, token=gateway.admin_token)
        assert (response.status, response.headers["Content-Type"]) == (400, "application/problem+json"), path
        assert (response.json["code"], response.json["outcome"]) == (response.code, "not-carried-out")
        assert cause in response.json["detail"]
    assert gateway.api("GET", "services")["services"] == []
