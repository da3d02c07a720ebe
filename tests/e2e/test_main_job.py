"""Relay live, store when offline, deliver on return: with real programs at both ends."""

import hashlib
import json
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import BINARIES, ENVIRONMENT, run, wait_for
from shop import Shop

# Keeps each request's body in a file, and logs the file's name in order of arrival.
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {}
http {
    client_body_temp_path bodies; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    log_format arrivals '$request_uri $request_body_file';
    access_log off;
    server {
        listen 127.0.0.1:FRONT;
        access_log arrivals.log arrivals;
        client_body_in_file_only on;
        location / { proxy_pass http://127.0.0.1:BACK; }
    }
    server {
        listen 127.0.0.1:BACK;
        return 201 "booked $request_uri";
    }
}
"""


def curl(*arguments):
    command = ["curl", "--silent", "--show-error", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True, timeout=150).stdout


def wait_until_listening(port):
    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(accepts, f"a server on port {port}")


def serve_files(world, **files):
    """Python's own file server. Returns its port."""
    folder, port = world.new_folder("files"), world.port()
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    world.program(sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", folder, port)
    wait_until_listening(port)
    return port


def start_nginx(world):
    folder, port = world.new_folder("site"), world.port()
    folder.mkdir()
    (folder / "nginx.conf").write_text(NGINX.replace("FRONT", str(port)).replace("BACK", str(world.port())))
    world.program(shutil.which("nginx") or "/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr")
    wait_until_listening(port)
    return folder, port


def test_curl_fetches_a_file_through_a_tls_tunnel(world):
    content, gateway = random.randbytes(3 << 20), world.gateway(tls=True)
    world.agent(gateway, "--expose", f"files={serve_files(world, report=content)}")
    token = gateway.cli("token", "create", "--subject", "ann", "--allow", "call:files").stdout.strip()

    fetched = curl("--cacert", gateway.ca, "--oauth2-bearer", token, f"{gateway.url}/r/files/report")

    assert hashlib.sha256(fetched).digest() == hashlib.sha256(content).digest()


def test_a_thousand_stored_posts_survive_sigkill_and_arrive_once_in_order(world, tmp_path):
    gateway, (site, port) = world.gateway(tls=True), start_nginx(world)
    agent = world.agent(gateway, "--expose", f"erp={port}")
    token = gateway.token("call:erp")

    def curl_each(requests):
        """One curl, one request after another. Returns each one's body and status."""
        shared = f'cacert = "{gateway.ca}"\noauth2-bearer = "{token}"\nwrite-out = "\\t%{{http_code}}|"\n'
        (tmp_path / "curlrc").write_text("next\n".join(f"{shared}{lines}\n" for lines in requests))
        replies = curl("--config", tmp_path / "curlrc").decode().split("|")[:-1]
        return [tuple(reply.split("\t")) for reply in replies]

    def post(name, body):
        (tmp_path / name).write_bytes(body)
        return f'url = "{gateway.url}/r/erp/{name}"\ndata-binary = "@{tmp_path / name}"'

    assert curl_each([post("live", b"first")]) == [("booked /live", "201")]

    agent.stop()
    orders = {f"order-{number}": random.randbytes(1 + number * 7) for number in range(1000)}
    accepted = curl_each(post(name, body) for name, body in orders.items())
    assert [status for _, status in accepted] == ["202"] * 1000

    gateway.kill()
    gateway.start()
    agent.start()

    calls = [json.loads(body)["id"] for body, _ in accepted]
    responses = curl_each(f'url = "{gateway.url}/v1/calls/{call}/response?wait=60s"' for call in calls)
    assert responses == [(f"booked /{name}", "201") for name in orders]
    log = site / "arrivals.log"
    wait_for(lambda: "/order-999 " in log.read_text(), "nginx to log the last order")
    arrivals = [line.split(" ") for line in log.read_text().splitlines()]
    assert [target for target, _ in arrivals] == ["/live", *(f"/{name}" for name in orders)]
    assert [(site / file).read_bytes() for _, file in arrivals] == [b"first", *orders.values()]
    assert not any(gateway.api("GET", "services/erp")["counts"].values())


def test_a_busy_caller_returns_to_live_calls_after_an_outage(world):
    def slowly(request):
        time.sleep(0.05)
        return 200, request.body

    shop = Shop(world, slowly).connect()
    done, writes = threading.Event(), []

    def keep_writing():
        # Twice as fast as the origin serves one at a time, and never slowed by waiting for an answer.
        while not done.wait(0.025):
            writes.append(pool.submit(shop.call, body=b"%d" % len(writes)))

    def is_live():
        latest = shop.origin.requests[-30:]
        return len(latest) == 30 and not any("Postern-Call-Id" in request.headers for request in latest)

    shop.agent.stop()
    with ThreadPoolExecutor(300) as pool:
        caller = pool.submit(keep_writing)
        try:
            wait_for(lambda: len(writes) >= 200, "five seconds of writes", timeout=60)
            shop.agent.start()
            wait_for(is_live, "calls to be live again while the caller keeps writing", timeout=90)
        finally:
            done.set()
            caller.result()

    assert {write.result().status for write in writes} == {200, 202}
    wait_for(shop.holds_nothing, "the backlog to end")
    assert sorted(map(int, shop.origin.bodies)) == list(range(len(writes)))


def test_the_demo_shows_a_live_call_a_stored_call_and_its_response(tmp_path):
    tour = run("postern", "demo", "--once", "--listen", 0, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}).stdout

    live, stored, delivered = [line for line in tour.splitlines() if line.lstrip().startswith("<")]
    assert "201" in live and "2 loaves" in live
    assert "202" in stored and '"queued"' in stored
    assert "201" in delivered and "12 eggs" in delivered
    assert not list(tmp_path.iterdir()), "the demo left files behind"


def test_the_demo_serves_your_own_app_with_a_curl_line_that_works(world):
    port = serve_files(world, menu=b"soup")
    demo = world.program(BINARIES / "postern", "demo", "--listen", 0, "--expose", f"app={port}")
    lines = demo.wait_for_log(r"export TOKEN=.*\n.*curl .*\n")[0]

    pasted = subprocess.run(["sh", "-c", lines], env=ENVIRONMENT, capture_output=True, text=True, check=True)

    assert pasted.stdout.startswith("HTTP/1.1 200") and 'href="menu"' in pasted.stdout
    demo.stop()
