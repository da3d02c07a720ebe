"""How fast stored calls reach an origin once its agent is back."""

import time
from contextlib import closing
from statistics import median

from caller import Caller, Target, call_many, service
from harness import wait_for
from measure import print_table, spread
from slow_link import SlowLink
from web import SMALL, NginxOrigin, wrk

KEYS = 1000
ORIGIN_SECONDS = 0.005


def print_rates(title, rates):
    """Each against the first."""
    base = median(next(iter(rates.values())))
    rows = [[name, median(own), spread(own), f"{median(own) / base:.0%}"] for name, own in rates.items()]
    print_table(title, ["calls", "per second", "spread", "share"], rows)


def is_drained(gateway):
    counts = gateway.api("GET", "services/app")["counts"]
    assert not counts["poison"], counts
    return not any(counts.values())


def take_offline(gateway, agent):
    agent.stop()
    gateway.wait_for_service("app", "offline")


def drain_keys(world, options):
    origin, gateway = NginxOrigin(world), world.gateway(tls=True)
    agent, target = world.agent(gateway, "--expose", f"app={origin.port}"), service(gateway)
    url, authorization = f"{gateway.url}/r/app/small", [f"Authorization: Bearer {target.token}"]

    def store(caller, number):
        caller.call("POST", "/small", SMALL, {"Postern-Key": f"key-{number % KEYS}"}, statuses=(202,))

    rates = {"live, 64 connections": [], "stored": []}
    live, stored = rates.values()
    for _ in range(options.rounds):
        load = wrk(url, origin, 64, options.seconds, headers=authorization, body=origin.small, expected=origin.small)
        assert not load.errors, load
        live.append(load.requests / load.seconds)
        take_offline(gateway, agent)
        call_many(target, options.stored_calls, store)
        agent.start().wait_until_connected()
        start = time.monotonic()
        wait_for(lambda: is_drained(gateway), "the backlog to drain", timeout=300)
        stored.append(options.stored_calls / (time.monotonic() - start))
    print_rates(f"Draining {options.stored_calls:,} stored POSTs with {KEYS:,} keys, on loopback", rates)


def drain_in_order(world, options):
    arrivals = []

    def work(request):
        arrivals.append(time.monotonic())
        time.sleep(ORIGIN_SECONDS)
        return 200, b""

    link = SlowLink(world, 0.05, options.mbit * 1e6)
    with link.at_site():
        origin = world.origin(work)
    gateway = link.gateway()
    agent = link.agent(gateway, "--expose", f"app={origin.port}")
    bodies = [b"%d" % number for number in range(options.seconds * 100)]

    def send(target, status):
        with closing(Caller(target)) as caller:
            for body in bodies:
                caller.call("POST", "/", body, statuses=(status,))

    def rate_at_origin():
        assert origin.bodies == bodies, "calls were lost, repeated or out of order"
        rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        arrivals.clear()
        origin.requests.clear()
        return rate

    rates = {"direct, at the site": [], "stored, across the link": []}
    direct, stored = rates.values()
    for _ in range(options.rounds):
        with link.at_site():
            send(Target("127.0.0.1", origin.port), 200)
        direct.append(rate_at_origin())
        take_offline(gateway, agent)
        send(service(gateway), 202)
        with link.at_site():
            agent.start()
        wait_for(lambda: len(arrivals) >= len(bodies), "the calls to arrive", timeout=300)
        wait_for(lambda: is_drained(gateway), "the backlog to drain")
        stored.append(rate_at_origin())
    title = f"{len(bodies)} calls in order, of {ORIGIN_SECONDS * 1000:g} ms each, over a round trip of 50 ms"
    print_rates(title, rates)
