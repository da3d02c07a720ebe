"""Measures the live relay beside its peers, in interleaved rounds, with wrk calling nginx on loopback.

Callers use TLS 1.3 with AES-128-GCM and P-384 on every route, and may resume sessions.
  direct         the origin serves HTTPS
  postern        as shipped: HTTPS at the gateway, a TLS tunnel, a token checked on every request
  rathole        a TLS tunnel (rathole has no setting for its version or cipher); the origin serves HTTPS
  nginx+rathole  HTTPS at nginx, with kept-alive connections through a WSS tunnel: the same job as Postern's
  ssh            ssh -R with aes128-gcm; the origin serves HTTPS
Behind a bare tunnel the origin pays for the caller's TLS, so its CPU time is shown too.
"""

import argparse
import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import median

from harness import request
from measure import MIB, add_choice, new_world, print_machine, print_table, rss, spread
from routes import ROUTES
from web import CIPHER, SMALL, NginxOrigin, wrk


@dataclass
class Workload:
    title: str
    path: str
    connections: int
    keep_alive: bool = True

    @property
    def is_bulk(self):
        return self.path != "/small"


WORKLOADS = {
    "small": Workload("128-byte responses, 64 connections", "/small", 64),
    "small-256": Workload("128-byte responses, 256 connections", "/small", 256),
    "connect": Workload("A new connection for each request, 64 at once", "/small", 64, keep_alive=False),
    "download": Workload("Bulk download, 4 connections", "/bulk", 4),
    "upload": Workload("Bulk upload, 4 connections", "/upload", 4),
}


@dataclass
class Sample:
    """In requests, or in megabytes for a bulk workload."""

    rate: float
    relay_micros: float
    origin_micros: float


def give_every_route_the_same_tls(world):
    """wrk has no option for these. The gateway chooses P-384 for a client that lacks ML-KEM."""
    config = world.folder / "openssl.cnf"
    sections = "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\nsystem_default = tls\n"
    config.write_text(f"{sections}[tls]\nCiphersuites = {CIPHER}\nGroups = P-384\n")
    os.environ["OPENSSL_CONF"] = str(config)


def check_bodies(name, route, origin):
    def call(method, path, body=None):
        return request(route.port, method, route.prefix + path, body, token=route.token, ca=route.ca)

    bulk = origin.bulk.read_bytes()
    assert call("GET", "/small").body == SMALL, f"{name} altered a small response"
    assert call("GET", "/bulk").body == bulk, f"{name} altered a download"
    assert call("PUT", f"/kept/{route.port}", bulk).status == 201, f"{name} refused an upload"
    assert (origin.folder / "kept" / str(route.port)).read_bytes() == bulk, f"{name} altered an upload"
    if route.token:
        assert request(route.port, "GET", f"{route.prefix}/small", ca=route.ca).status == 401


def run(workload, route, origin, seconds, compare):
    """Returns a sample and a count of errors. Comparing every body slows wrk, so timed runs check less."""
    is_upload = workload.path == "/upload"
    response = origin.bulk if workload.path == "/bulk" else origin.small
    load = wrk(
        route.url(workload.path),
        origin,
        workload.connections,
        seconds,
        headers=route.headers,
        keep_alive=workload.keep_alive,
        body=origin.bulk if is_upload else None,
        expected=response if compare or is_upload else None,
        relay=route.pids,
    )
    done = load.requests * (origin.bulk.stat().st_size / 1e6 if workload.is_bulk else 1)
    costs = (cpu * 1e6 / done if done else 0 for cpu in [load.relay_cpu, load.origin_cpu])
    return Sample(done / load.seconds, *costs), load.errors


def report(workload, samples, errors):
    unit = "MB" if workload.is_bulk else "req"
    rows = []
    for name, own in samples.items():
        # Round by round, so that a change in the machine's speed cancels out.
        pairs = zip(samples.get("postern", []), own, strict=False)
        ratios = [ours.rate / theirs.rate for ours, theirs in pairs if theirs.rate]
        rates = [sample.rate for sample in own]
        costs = [median(s.relay_micros for s in own) or "-", median(s.origin_micros for s in own)]
        ratio = f"{median(ratios):.2f}x" if ratios and name != "postern" else "-"
        rows.append([name, median(rates), spread(rates), *costs, errors[name], ratio])
    header = ["route", f"{unit}/s", "spread", f"relay CPU µs/{unit}", f"origin CPU µs/{unit}", "errors", "Postern is"]
    print_table(workload.title, header, rows)


def main():
    parser = argparse.ArgumentParser(
        "tests/bench/relay", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_choice(parser, "--scenarios", WORKLOADS)
    add_choice(parser, "--routes", ROUTES)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each route in each scenario (3)")
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a run, once it is steady (1.5)")
    parser.add_argument("--bulk-mib", type=int, default=4, help="the size of a bulk body (4)")
    options = parser.parse_args()

    print_machine()
    print(f"Medians of {options.rounds} rounds of {options.seconds:g} s, after a warm-up that compares every response.")
    failed = False
    with new_world() as world:
        give_every_route_the_same_tls(world)
        origin = NginxOrigin(world, options.bulk_mib * MIB)
        routes = {name: ROUTES[name](world, origin) for name in options.routes}
        ours = routes["postern"].pids if "postern" in routes else []
        idle = [rss(pid) / MIB for pid in ours]
        for name, route in routes.items():
            check_bodies(name, route, origin)

        for workload in map(WORKLOADS.get, options.scenarios):
            samples, errors, order = defaultdict(list), Counter(), list(routes)
            for name in order:
                errors[name] += run(workload, routes[name], origin, 0.3, compare=True)[1]
            for _ in range(options.rounds):
                for name in order:
                    sample, count = run(workload, routes[name], origin, options.seconds, compare=False)
                    samples[name].append(sample)
                    errors[name] += count
                order.append(order.pop(0))
            report(workload, samples, errors)
            failed |= errors["postern"] > 0

        if ours:
            rows = zip(["postern", "postern-agent"], idle, [rss(pid) / MIB for pid in ours], strict=True)
            print_table("Resident memory", ["program", "idle, MiB", "after the runs, MiB"], rows)
    if failed:
        sys.exit("Some calls through Postern failed.")


if __name__ == "__main__":
    main()
