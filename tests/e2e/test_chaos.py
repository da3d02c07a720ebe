"""Traffic under kills, freezes and broken links, and a check of the history that it leaves.

TEST_SEED picks the faults, though not how they interleave with the traffic. TEST_CHAOS_SECONDS is the length.
"""

import http.client
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness import request, wait_for
from shop import ASYNC, QUICK_RETRIES
from sites import Site, take_all

SEED = int(os.environ.get("TEST_SEED", "1"))
SECONDS = float(os.environ.get("TEST_CHAOS_SECONDS", "15"))
LINK_TIMEOUT = ["--link-timeout", "2s"]
CALLS, PRICES, ORDERS = "/r/shop/", "/v1/topics/prices/messages", "/v1/queues/orders/messages"


@dataclass
class Write:
    body: str
    outcome: str


def outcome_of(port, target, body, **options):
    try:
        response = request(port, "POST", target, body, **options)
    except ConnectionRefusedError:
        return "refused"
    except (OSError, http.client.HTTPException):
        return "unknown"
    if not response.code:
        assert response.status < 300, response.body
        return "accepted"
    assert response.status in (429, 502, 503, 504), response.body
    return "refused" if response.json["outcome"] == "not-carried-out" else "unknown"


def write_until(stop, key, port, target, **options):
    """One write at a time, so that their order is known. Returns the history."""
    history = []
    for number in itertools.count():
        if stop.wait(0.03):
            return history
        body = f"{key} {number}"
        history.append(Write(body, outcome_of(port, target, body, **options)))


def faults_in(history, delivered, poisoned=(), may_repeat=True):
    """How one key's deliveries to one receiver break the promises."""
    outcomes = {write.body: write.outcome for write in history}
    arrived = {*delivered, *poisoned}
    faults = [f"lost: {body}" for body, outcome in outcomes.items() if outcome == "accepted" and body not in arrived]
    faults += [f"refused or never sent: {body}" for body in arrived if outcomes.get(body, "refused") == "refused"]
    # A write with no answer may land at any time, and a repeat may come late from an agent that was frozen.
    firsts = [body for body in dict.fromkeys(delivered) if outcomes.get(body) == "accepted" and body not in poisoned]
    places = {body: place for place, body in enumerate(outcomes)}
    faults += [f"out of order: {a} before {b}" for a, b in itertools.pairwise(firsts) if places[a] > places[b]]
    if not may_repeat:
        faults += [f"repeated: {body}" for body, count in Counter(delivered).items() if count > 1]
    return faults


def test_the_checker_finds_each_broken_promise():
    history = [Write("a", "accepted"), Write("b", "refused"), Write("c", "unknown"), Write("d", "accepted")]
    assert faults_in(history, ["a", "a", "d", "c"]) == faults_in(history, ["d"], poisoned=["a"]) == []
    assert faults_in(history, ["a"]) == ["lost: d"]
    assert faults_in(history, ["a", "b", "d"]) == ["refused or never sent: b"]
    assert faults_in(history, ["d", "a"]) == ["out of order: d before a"]
    assert faults_in(history, ["a", "a", "d"], may_repeat=False) == ["repeated: a"]


class Receiver:
    """An origin that is now and then busy, and that never takes a body ending in 77. It notes what it took."""

    def __init__(self, world):
        self.taken, self.chance = [], random.Random(SEED)
        self.url = world.origin(self._answer).url

    def _answer(self, request):
        if request.body.endswith(b"77"):
            return 500, b""
        if self.chance.random() < 0.05:
            return 503, b""
        self.taken.append(request.body.decode())
        return 200, b""


def by_key(bodies):
    groups = defaultdict(list)
    for body in bodies:
        groups[body.partition(" ")[0]].append(body)
    return groups


def cause_faults(chance, gateway, sites):
    """Rounds of one or two faults at once. Each is undone before the next round."""

    def kill(program, start):
        program.kill()
        return start

    def freeze(program):
        program.signal(signal.SIGSTOP)
        return lambda: program.signal(signal.SIGCONT)

    def cut(link):
        link.cut()
        return link.mend

    def mute(link, *directions):
        link.mute(*directions)
        return lambda: None

    choices = {"gateway": {"kill": lambda: kill(gateway, gateway.start), "freeze": lambda: freeze(gateway)}}
    for site in sites:
        choices[site.agent.folder.name] = {
            "kill": lambda site=site: kill(site.agent, site.start),
            "freeze": lambda site=site: freeze(site.agent),
            "cut": lambda site=site: cut(site.link),
            "mute up": lambda site=site: mute(site.link, "up"),
            "mute down": lambda site=site: mute(site.link, "down"),
        }
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        time.sleep(chance.uniform(0.2, 1))
        faults = [(name, chance.choice(list(choices[name]))) for name in chance.sample(list(choices), 2)]
        length = chance.choice([0, 0.2, 0.5, 1, 3.5])
        print(time.strftime("%X", time.gmtime()), faults, f"for {length} s")
        undoings = [choices[name][fault]() for name, fault in faults]
        time.sleep(length)
        for undo in undoings:
            undo()


def test_accepted_writes_arrive_in_order_and_refused_ones_never_do(world):
    print(f"TEST_SEED={SEED}")
    gateway = world.gateway(*LINK_TIMEOUT, "--link-grace", "3s", "--hold-timeout", "200ms")
    gateway.api("PUT", "services/shop", QUICK_RETRIES)
    gateway.api("PUT", "queues/orders")
    gateway.api("PUT", "topics/prices")
    shop, sites = Receiver(world), []
    receivers = {"shop-calls": shop}
    for name in ["east", "west"]:
        gateway.api("PUT", f"topics/prices/subscriptions/{name}", QUICK_RETRIES)
        receivers[f"prices-{name}"] = Receiver(world)
    # Every agent offers the service, and two of them share a subscription.
    for queue in ["prices-east", "prices-west", "prices-west"]:
        flags = ["--expose", f"shop={shop.url}", "--trigger", f"{queue}={receivers[queue].url}/,concurrency=4"]
        sites.append(Site(world, gateway, *LINK_TIMEOUT, *flags))

    token = gateway.token("call:shop", "send:prices")
    lanes = {"call-1": (gateway, CALLS), "call-2": (gateway, CALLS), "call-3": (sites[0], CALLS)}
    lanes |= {"price-1": (gateway, PRICES), "price-2": (sites[1], PRICES)}
    lanes |= {f"order-{number}": (site, ORDERS) for number, site in enumerate(sites)}
    stop, jobs = threading.Event(), {}
    with ThreadPoolExecutor(len(lanes)) as pool:
        for key, (door, target) in lanes.items():
            options = {"headers": {"Postern-Key": key} | (ASYNC if target == CALLS else {})}
            options |= {"token": token} if door is gateway else {}
            jobs[key] = pool.submit(write_until, stop, key, door.port, target, **options)
        try:
            cause_faults(random.Random(SEED), gateway, sites)
        finally:
            stop.set()

    def is_settled(queue):
        counts = gateway.api("GET", f"queues/{queue}")["counts"]
        return counts["ready"] + counts["leased"] + counts["delayed"] == 0

    for site in sites:
        site.wait_until_drained(60 + SECONDS)
        assert site.outbox["refused"] == 0
    for queue in receivers:
        wait_for(lambda queue=queue: is_settled(queue), f"{queue} to empty", 60 + SECONDS)

    delivered = {queue: by_key(receiver.taken) for queue, receiver in receivers.items()}
    delivered["orders"] = by_key(take_all(gateway, "orders"))
    poisoned = {queue: by_key(take_all(gateway, f"{queue}-poison")) for queue in delivered}
    queues = {CALLS: ["shop-calls"], PRICES: ["prices-east", "prices-west"], ORDERS: ["orders"]}
    faults = []
    for key, (_, target) in lanes.items():
        history = jobs[key].result()
        print(key, dict(Counter(write.outcome for write in history)))
        assert any(write.outcome == "accepted" for write in history)
        for queue in queues[target]:
            found = faults_in(history, delivered[queue][key], poisoned[queue][key], may_repeat=target != ORDERS)
            faults += [f"{queue}: {fault}" for fault in found]
            # Poison excuses a missing delivery, so it must not be where everything went.
            assert len(poisoned[queue][key]) < len(delivered[queue][key])
    assert faults == []
