"""An agent gets out of a corporate network, and says what is wrong when it cannot."""

import base64
import email.utils
import re
import socket
import struct

import pytest
from harness import make_certificate, run
from wire import Server, connect, join, read_until

PASSWORD = "sesame-4711"


@pytest.fixture
def gateway(world):
    return world.gateway(tls=True)


@pytest.fixture
def tinyproxy(world, gateway, tmp_path):
    port = world.port()
    lines = [f"Port {port}", "Listen 127.0.0.1", f"BasicAuth site {PASSWORD}", f"ConnectPort {gateway.port}"]
    (tmp_path / "tinyproxy.conf").write_text("\n".join([*lines, "LogLevel Info", "Timeout 600", ""]))
    proxy = world.program("tinyproxy", "-d", "-c", tmp_path / "tinyproxy.conf")
    proxy.wait_for_log("Accepting connections")
    proxy.url = f"http://site:{PASSWORD}@127.0.0.1:{port}"
    return proxy


def doctor(url, token, *flags, env=None):
    """Returns the steps that failed, each with its advice, and all that was printed."""
    done = run("postern-agent", "doctor", "--gateway", url, "--token", token, *flags, check=False, env=env)
    failures = dict(re.findall(r"^FAIL +(\w+) +(.*)", done.stdout, re.M))
    assert (done.returncode != 0) == bool(failures), done.stdout + done.stderr
    return failures, done.stdout + done.stderr


def check_it_serves(world, gateway, *flags, env=None):
    agent = world.agent(gateway, "--expose", f"app={world.origin().url}", "--log-level", "debug", *flags, env=env)
    assert gateway.request("POST", "/r/app/", b"hello", token=gateway.token("call:app")).body == b"hello"
    assert PASSWORD not in agent.log and base64.b64encode(f"site:{PASSWORD}".encode()).decode() not in agent.log


@pytest.mark.parametrize("setting", ["--proxy", "HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_a_proxy_with_a_password_carries_the_tunnel_and_nothing_else(world, gateway, tinyproxy, setting):
    if setting == "--proxy":
        check_it_serves(world, gateway, setting, tinyproxy.url, env={"HTTP_PROXY": tinyproxy.url, "NO_PROXY": "*"})
    else:
        check_it_serves(world, gateway, env={setting: tinyproxy.url, "HTTP_PROXY": tinyproxy.url})
    assert re.findall(r"Request \(.*\): (\S+ \S+)", tinyproxy.log) == [f"CONNECT 127.0.0.1:{gateway.port}"]


@pytest.mark.parametrize("exceptions", ["example.com, 127.0.0.1", "127.0.0.0/8", "*"])
def test_no_proxy_exempts_the_gateway(world, gateway, exceptions):
    proxy = world.keep(Server(lambda _: None))
    check_it_serves(world, gateway, env={"HTTPS_PROXY": proxy.url, "NO_PROXY": exceptions})
    assert not proxy.connections


def test_a_wrong_proxy_password_is_reported_and_never_shown(world, gateway, tinyproxy):
    flags = ["--proxy", tinyproxy.url.replace(PASSWORD, f"{PASSWORD}-old")]
    agent = world.agent(gateway, *flags, "--log-level", "debug", wait=False)
    agent.wait_for_log("the proxy .* did not connect")
    failures, printed = doctor(gateway.url, agent.token, *flags)
    assert PASSWORD not in agent.log + printed
    assert re.search("password|auth|40[17]", failures["proxy"]), printed


def test_an_unsupported_proxy_scheme_is_named(world, gateway):
    agent = world.agent(gateway, env={"HTTPS_PROXY": f"socks4://site:{PASSWORD}@127.0.0.1:{world.port()}"}, wait=False)
    assert agent.process.wait(30) != 0
    assert "socks4" in agent.log and PASSWORD not in agent.log


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_a_socks5_proxy_with_a_password_carries_the_tunnel(world, gateway, scheme):
    seen = []

    def socks(near):
        def take(count):
            return near.recv(count, socket.MSG_WAITALL)

        def counted():
            return take(take(1)[0])

        assert take(1) == b"\x05" and 2 in counted()
        near.sendall(b"\x05\x02")
        _, user, password = take(1), counted(), counted()
        near.sendall(b"\x01\x00")
        host = socket.inet_ntoa(take(4)) if take(4)[3] == 1 else counted().decode()
        seen.append((user.decode(), password.decode(), host, *struct.unpack(">H", take(2))))
        near.sendall(b"\x05\x00\x00\x01" + bytes(6))
        join(near, connect(gateway.port))

    proxy = world.keep(Server(socks))
    check_it_serves(world, gateway, "--proxy", f"{scheme}://site:{PASSWORD}%40@127.0.0.1:{proxy.port}")
    assert seen == [("site", f"{PASSWORD}@", "127.0.0.1", gateway.port)]


def test_the_system_trust_store_is_used_unless_a_ca_is_given(gateway, tmp_path):
    token, system = gateway.token("listen:*"), {"SSL_CERT_FILE": str(gateway.ca)}
    assert doctor(gateway.url, token, env=system)[0] == {}
    assert "private CA" in doctor(gateway.url, token)[0]["tls"]
    assert "tls" in doctor(gateway.url, token, "--ca", make_certificate(tmp_path, "other")[0], env=system)[0]


def test_a_proxy_that_strips_the_upgrade_is_named_as_the_cause(world):
    gateway = world.gateway()

    def strip(near):
        far = connect(gateway.port)
        far.sendall(re.sub(rb"(?im)^(upgrade|connection):.*\n", b"", read_until(near)))
        join(near, far)

    proxy = world.keep(Server(strip))
    agent = world.agent(gateway, link=proxy, wait=False)
    agent.wait_for_log("a proxy on the way stripped the Upgrade")
    assert "a proxy on the way stripped the Upgrade" in doctor(proxy.url, agent.token)[0]["upgrade"]


def test_doctor_passes_every_step_of_a_sound_setup_without_joining(world, gateway, tinyproxy):
    flags = ["--ca", gateway.ca, "--proxy", tinyproxy.url, "--expose", f"app={world.origin().url}"]
    _, printed = doctor(gateway.url, gateway.token("listen:app"), *flags)
    passed = set(re.findall(r"^ok +(\w+)", printed, re.M))
    assert passed >= {"dns", "proxy", "tls", "upgrade", "token", "clock", "rights", "origin"}, printed
    assert PASSWORD not in printed
    assert gateway.api("GET", "agents")["agents"] == []


def test_doctor_names_what_to_fix(world, gateway):
    token, trust, closed = gateway.token("listen:app"), ["--ca", gateway.ca], f"127.0.0.1:{world.port()}"
    assert closed in doctor(f"https://{closed}", token)[0]["connect"]
    assert closed in doctor(gateway.url, token, "--proxy", f"http://{closed}")[0]["proxy"]
    assert "does not speak TLS" in doctor(f"https://127.0.0.1:{gateway.admin_port}", token)[0]["tls"]
    assert list(doctor(gateway.url, token[:-8], *trust)[0]) == ["token"]
    failures, _ = doctor(gateway.url, token, *trust, "--expose", f"erp=http://{closed}")
    assert "--allow listen:erp" in failures["rights"] and closed in failures["origin"]


def test_doctor_notices_a_wrong_clock_and_a_server_that_is_no_gateway(world):
    page = f"HTTP/1.1 200 OK\r\nDate: {email.utils.formatdate(1e9, usegmt=True)}\r\nContent-Length: 0\r\n\r\n"
    server = world.keep(Server(lambda connection: (read_until(connection), connection.sendall(page.encode()))))
    failures, _ = doctor(server.url, "token")
    assert "time synchronisation" in failures["clock"] and "not the gateway's address" in failures["upgrade"]
