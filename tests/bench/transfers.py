"""Large bodies: their speed, their memory, and what they do to small calls."""

import hashlib
import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

from caller import Caller, Target, service
from measure import MIB, peak_rss, percentile, print_table, reset_peak_rss, rss, spread
from slow_link import SITE, SlowLink
from web import SMALL, NginxOrigin

LATENCY_HEADER = ["route", "idle, ms", "beside it, ms", "ratio", "p99 beside it, ms", "calls", "download, kbit/s"]


def download(target, seconds):
    """Bytes a second: over the whole time, and over its second half."""
    with closing(Caller(target)) as caller:
        start, total, halfway = time.monotonic(), 0, None
        response = caller.open("GET", "/huge")
        while (elapsed := time.monotonic() - start) < seconds or not halfway:
            if not halfway and elapsed >= seconds / 2:
                halfway = elapsed, total
            if not (piece := response.read1(MIB)):
                assert not response.length, "the download was cut short"
                response.close()
                response = caller.open("GET", "/huge")
            total += len(piece)
        response.close()
        return total / elapsed, (total - halfway[1]) / (elapsed - halfway[0])


def time_small_calls(caller, seconds):
    """In milliseconds, one call at a time."""
    took, deadline = [], time.monotonic() + seconds
    while (start := time.monotonic()) < deadline:
        assert caller.call("GET", "/small") == SMALL
        took.append((time.monotonic() - start) * 1000)
        time.sleep(0.002)
    return took


def latency_row(name, target, rounds, seconds):
    idle, beside, rates = [], [], []
    # The download has its own process, so that it does not hold Python's lock while a call is being timed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, closing(Caller(target)) as caller:
        caller.call("GET", "/small")
        for _ in range(rounds):
            idle += time_small_calls(caller, seconds / 4)
            bulk = pool.submit(download, target, seconds * 1.25)
            time.sleep(seconds / 4)
            beside += time_small_calls(caller, seconds)
            rates.append(bulk.result()[0] * 8 / 1000)
            # What the download left on the link is not to be counted as idle.
            caller.call("GET", "/small")
    ratio = f"{median(beside) / median(idle):.1f}x"
    return [name, median(idle), median(beside), ratio, percentile(beside, 0.99), len(beside), median(rates)]


def across(world, round_trip, bits_per_second):
    """An origin behind a slow link: the ways to it by name, then the gateway and the agent."""
    link = SlowLink(world, round_trip, bits_per_second)
    with link.at_site():
        origin = NginxOrigin(world, address=SITE)
    gateway = link.gateway()
    agent = link.agent(gateway, "--expose", f"app={origin.port}")
    return {"plain TCP": Target(SITE, origin.port), "postern": service(gateway)}, gateway, agent


def long_download(world, options):
    targets, *_ = across(world, 0.1, options.mbit * 1e6)
    samples = {name: [] for name in targets}
    for _ in range(options.rounds):
        for name, target in targets.items():
            samples[name].append(download(target, options.seconds))
            # Lets the link's queue empty.
            time.sleep(0.5)
    rows, plain = [], [median(rates) for rates in zip(*samples["plain TCP"], strict=True)]
    for name, own in samples.items():
        whole, late = zip(*own, strict=True)
        shares = [f"{median(rates) / base:.0%}" for rates, base in zip([whole, late], plain, strict=True)]
        rows.append([name, median(whole) / 1e6, spread(whole), shares[0], median(late) / 1e6, shares[1]])
    title = f"One download for {options.seconds} s, over {options.mbit:g} Mbit/s with a round trip of 100 ms"
    print_table(title, ["route", "MB/s", "spread", "of plain TCP", "second half, MB/s", "of plain TCP"], rows)


def beside_on_loopback(world, options):
    origin, gateway = NginxOrigin(world), world.gateway(tls=True)
    world.agent(gateway, "--expose", f"app={origin.port}")
    direct = Target("127.0.0.1", origin.tls_port, ca=origin.certificate)
    targets = {"direct HTTPS": direct, "postern": service(gateway)}
    rows = [latency_row(name, target, options.rounds, options.seconds) for name, target in targets.items()]
    print_table("Median of small calls beside a download, on loopback", LATENCY_HEADER, rows)


def beside_on_long_link(world, options):
    targets, *_ = across(world, 0.1, options.mbit * 1e6)
    rows = [latency_row(name, target, options.rounds, options.seconds) for name, target in targets.items()]
    title = f"Median of small calls beside a download, over {options.mbit:g} Mbit/s with a round trip of 100 ms"
    print_table(title, LATENCY_HEADER, rows)


def beside_on_narrow_link(world, options):
    targets, gateway, agent = across(world, 0.05, 256e3)
    pids = [gateway.process.pid, agent.process.pid]
    before = start_watching_memory(pids)
    rows = [latency_row(name, target, options.rounds, options.seconds * 2) for name, target in targets.items()]
    title = "Median of small calls beside a download, over 256 kbit/s with a round trip of 50 ms"
    print_table(title, LATENCY_HEADER, rows)
    print("\nMemory grew by {:.1f} MiB at the gateway and {:.1f} MiB at the agent.".format(*growth(pids, before)))
    assert agent.log.count(" connected gateway=") == 1, f"the tunnel dropped:\n{agent.log}"


def start_watching_memory(pids):
    for pid in pids:
        reset_peak_rss(pid)
    return [rss(pid) for pid in pids]


def growth(pids, before):
    """To the peak, in MiB."""
    return [max(0, peak_rss(pid) - start) / MIB for pid, start in zip(pids, before, strict=True)]


BLOCK = os.urandom(MIB - 8)


def blocks(count):
    return (number.to_bytes(8) + BLOCK for number in range(count))


def digest(pieces):
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest().encode()


class StreamingHandler(BaseHTTPRequestHandler):
    """GET /{sized or chunked}/{MiB} sends that much. PUT answers with the hash of what it got."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        _, framing, count = self.path.split("/")
        is_sized = framing == "sized"
        self.send_response(200)
        self.send_header(*(("Content-Length", int(count) * MIB) if is_sized else ("Transfer-Encoding", "chunked")))
        self.end_headers()
        for block in blocks(int(count)):
            self.wfile.write(block if is_sized else b"%x\r\n%b\r\n" % (MIB, block))
        self.wfile.write(b"" if is_sized else b"0\r\n\r\n")

    def do_PUT(self):
        answer = digest(self.pieces())
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    def pieces(self):
        if length := int(self.headers.get("Content-Length", 0)):
            yield from (self.rfile.read(min(MIB, length - at)) for at in range(0, length, MIB))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def log_message(self, *_):
        pass


def huge_bodies(world, options):
    origin = world.exits.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StreamingHandler))
    origin.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=origin.serve_forever, daemon=True).start()
    world.exits.callback(origin.shutdown)
    gateway = world.gateway(tls=True)
    pids = [gateway.process.pid, world.agent(gateway, "--expose", f"app={origin.server_port}").process.pid]
    count, rows = options.body_mib, []
    expected, caller = digest(blocks(count)), world.keep(Caller(service(gateway)))
    before = start_watching_memory(pids)

    def fetch(framing):
        response = caller.open("GET", f"/{framing}/{count}")
        return digest(iter(lambda: response.read(MIB), b""))

    def send(framing):
        return caller.call("PUT", "/", blocks(count), {"Content-Length": count * MIB} if framing == "sized" else {})

    for direction, transfer in [("download", fetch), ("upload", send)]:
        for framing in ["sized", "chunked"]:
            start = time.monotonic()
            assert transfer(framing) == expected, f"the hash of a {framing} {direction} differs"
            rows.append([f"{direction}, {framing}", "matches", time.monotonic() - start, *growth(pids, before)])
    header = ["body", "SHA-256", "seconds", "gateway's growth so far, MiB", "agent's, MiB"]
    print_table(f"Bodies of {count:,} MiB, at the pace of a caller and an origin in Python", header, rows)
