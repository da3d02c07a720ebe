"""Certificates from files and from an ACME CA, replaced without a restart."""

import http.client
import json
import socket
import ssl
import struct
import threading
from contextlib import closing, suppress

import pytest
from harness import Gateway, make_certificate, request, shut_down, wait_for
from wire import connect, publish


def certificate_of(gateway, host, ca):
    """The certificate that is served for `host`, if `ca` vouches for it."""
    context = ssl.create_default_context(cafile=ca)
    with suppress(ssl.SSLError), context.wrap_socket(connect(gateway.port), server_hostname=host) as connection:
        return connection.getpeercert()


def test_new_certificate_files_are_used_without_dropping_tunnels(world, tmp_path):
    gateway = world.gateway(tls=True)
    agent = publish(world, gateway, world.origin().url)
    old = tmp_path / "old.pem"
    old.write_bytes(gateway.ca.read_bytes())
    certificate, key = make_certificate(tmp_path, "renewed")

    certificate.replace(gateway.ca)
    gateway.wait_for_log("keeping the old certificate")
    assert certificate_of(gateway, "localhost", old)

    key.replace(gateway.ca.with_suffix(".key"))
    wait_for(lambda: certificate_of(gateway, "localhost", gateway.ca), "the new certificate")
    assert gateway.request("POST", "/r/app/", b"hello").body == b"hello"
    assert agent.log.count(" connected gateway=") == 1


class Dns:
    """Says that every name is 127.0.0.1, but for those that start with `missing`."""

    def __init__(self):
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self):
        with suppress(OSError, ValueError):
            while True:
                query, asker = self.socket.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                is_known = question[-4:-2] == b"\0\1" and not question[1:].startswith(b"missing")
                record = struct.pack(">HHHIH4B", 0xC00C, 1, 1, 60, 4, 127, 0, 0, 1) if is_known else b""
                self.socket.sendto(query[:2] + struct.pack(">5H", 0x8180, 1, is_known, 0, 0) + question + record, asker)

    def close(self):
        shut_down([self.socket])
        self.socket.close()


@pytest.fixture
def acme(world, tmp_path):
    """Makes a gateway for gw.test, and a Pebble that validates on its port. Returns both."""

    def start(**settings):
        (certificate, key), port, management_port = make_certificate(tmp_path, "pebble"), world.port(), world.port()
        flags = ["--acme", "gw.test", "--acme-directory", f"https://127.0.0.1:{port}/dir", "--acme-ca", certificate]
        gateway = world.keep(Gateway(world.new_folder("gateway"), *flags, "--acme-email", "ann@example.com"))
        settings |= {"listenAddress": f"127.0.0.1:{port}", "managementListenAddress": f"127.0.0.1:{management_port}"}
        settings |= {"certificate": str(certificate), "privateKey": str(key)}
        settings |= {"tlsPort": gateway.port, "httpPort": world.port()}
        (tmp_path / "pebble.json").write_text(json.dumps({"pebble": settings}))
        flags = ["-config", tmp_path / "pebble.json", "-dnsserver", f"127.0.0.1:{world.keep(Dns()).port}"]
        pebble = world.program("pebble", *flags, env={"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"})

        def root():
            with suppress(ConnectionError):
                request(port, "GET", "/dir", ca=certificate)
                return request(management_port, "GET", "/roots/0", ca=certificate).body

        pebble.root = tmp_path / "root.pem"
        pebble.root.write_bytes(wait_for(root, "Pebble to start"))
        return gateway.start(), pebble

    return start


def test_acme_certifies_the_domain_and_each_services_hosts_and_keeps_them(world, acme):
    gateway, pebble = acme()
    gateway.wait_for_log(r"DNS records needed.*\*\.gw\.test")
    gateway.api("PUT", "services/app", {"hosts": ["shop.test"]})
    hosts = ["gw.test", "app.gw.test", "shop.test"]
    issued = [wait_for(lambda host=host: certificate_of(gateway, host, pebble.root), host) for host in hosts]
    assert not certificate_of(gateway, "other.gw.test", pebble.root)

    with closing(http.client.HTTPConnection("app.gw.test")) as browser:
        context = ssl.create_default_context(cafile=pebble.root)
        browser.sock = context.wrap_socket(connect(gateway.port), server_hostname="app.gw.test")
        browser.request("GET", "/", headers={"Authorization": f"Bearer {gateway.token('call:app')}"})
        assert browser.getresponse().headers["Postern-Error"] == "service-offline"

    pebble.kill()
    gateway.stop()
    gateway.start()
    assert [certificate_of(gateway, host, pebble.root) for host in hosts] == issued


def test_a_name_without_a_dns_record_is_reported_and_holds_up_no_other(acme):
    gateway, pebble = acme()
    gateway.api("PUT", "services/app", {"hosts": ["missing.test"]})
    gateway.wait_for_log(r"cannot get a certificate; its DNS record.*missing\.test")
    assert wait_for(lambda: certificate_of(gateway, "app.gw.test", pebble.root), "the other name")


def test_a_certificate_is_renewed_before_it_expires(acme):
    gateway, pebble = acme(certificateValidityPeriod=9)
    first = wait_for(lambda: certificate_of(gateway, "gw.test", pebble.root), "a certificate")
    assert wait_for(lambda: certificate_of(gateway, "gw.test", pebble.root) not in (first, None), "its renewal")
