"""The agent posts a queue's messages to a local handler."""

import threading
import time

import pytest
from harness import wait_for
from queue_client import Queue, Topic, bodies

OK, FAILED = (200, b""), (500, b"out of tea")


@pytest.fixture
def queue(gateway):
    return Queue(gateway).create(retry_delay="10ms")


@pytest.fixture
def gate():
    """Holds handlers until it is set, or the test ends."""
    event = threading.Event()
    yield event
    event.set()


def trigger(world, queue, origin, options="", **more):
    return world.agent(queue.gateway, "--trigger", f"{queue.name}={origin.url}/on-order?v=1{options}", **more)


def attempt(request):
    return int(request.headers["Postern-Attempt"])


def runs(origin):
    return [(request.body.decode(), attempt(request)) for request in origin.requests]


def let_leases_pass(gateway, count, lease):
    """Waits by the gateway's own clock, until so many leases of another queue have run out."""
    clock = Queue(gateway, f"clock-{time.monotonic_ns()}").create(lease=lease, max_attempts=count + 1)
    clock.send("tick")
    for _ in range(count + 1):
        clock.next()


def test_the_handler_gets_the_message_with_its_type_and_properties(world, queue):
    origin = world.origin(lambda _: (204, b""))
    sent = queue.send(bytes(range(256)), {"Content-Type": "image/png", "Postern-Property-Region": "eu"})
    trigger(world, queue, origin)
    queue.wait_for_counts()
    [request] = origin.requests
    assert (request.method, request.target, request.body) == ("POST", "/on-order?v=1", bytes(range(256)))
    names = ["Content-Type", "Postern-Property-Region", "Postern-Message-Id", "Postern-Attempt", "Authorization"]
    assert [request.headers[name] for name in names] == ["image/png", "eu", sent["id"], "1", None]


def test_a_property_cannot_add_a_header(world, queue):
    origin = world.origin()
    queue.batch({"body": "x", "properties": {"a": "1\r\nX-Forged: 1", "b\r\nX-Forged: 1\r\nc": 2}})
    trigger(world, queue, origin)
    queue.wait_for_counts()
    assert [request.headers["X-Forged"] for request in origin.requests] == [None]


def test_by_default_messages_run_in_order_retries_included(world, queue):
    origin = world.origin(lambda request: FAILED if int(request.body) % 20 == 10 and attempt(request) < 3 else OK)
    queue.batch(*({"body": str(n), "key": f"k{n % 3}" if n % 4 else None} for n in range(100)))
    trigger(world, queue, origin)
    queue.wait_for_counts()
    assert runs(origin) == [(str(n), a) for n in range(100) for a in ([1, 2, 3] if n % 20 == 10 else [1])]


@pytest.mark.parametrize("status", [302, 404, 500])
def test_five_failures_poison_and_unblock_the_next(world, queue, status):
    origin = world.origin(lambda request: (status, b"out of tea") if request.body == b"bad" else OK)
    queue.batch("bad", "good")
    trigger(world, queue, origin)
    queue.wait_for_counts(poison=1)
    assert runs(origin) == [*(("bad", n) for n in range(1, 6)), ("good", 1)]
    kept = queue.poison.next()
    assert kept["reason"] == "max-attempts" and f"{status}: out of tea" in kept["error"]


def test_concurrency_is_used_and_not_exceeded(world, gateway, queue, gate):
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.batch(*({"body": body, "key": body[0]} for body in ["a1", "a2", "a3", "b1", "c1", "d1"]))
    trigger(world, queue, origin, ",concurrency=3")
    wait_for(lambda: len(origin.requests) >= 3, "three handlers")
    let_leases_pass(gateway, 1, "200ms")
    assert sorted(origin.bodies) == [b"a1", b"b1", b"c1"]
    gate.set()
    queue.wait_for_counts()
    assert len(origin.requests) == 6


def test_each_key_keeps_its_order_across_agents_and_retries(world, queue):
    origin = world.origin(lambda request: FAILED if int(request.body) % 7 == 0 and attempt(request) == 1 else OK)
    for _ in range(2):
        trigger(world, queue, origin, ",concurrency=4")
    queue.batch(*({"body": str(n), "key": f"k{n % 5}"} for n in range(200)))
    queue.wait_for_counts()
    for key in range(5):
        expected = [(str(n), a) for n in range(key, 200, 5) for a in ([1, 2] if n % 7 == 0 else [1])]
        assert [run for run in runs(origin) if int(run[0]) % 5 == key] == expected


def test_a_rate_spreads_the_requests(world, queue):
    origin = world.origin()
    trigger(world, queue, origin, ",concurrency=8,rate=10")
    start = time.monotonic()
    queue.batch(*map(str, range(21)))
    queue.wait_for_counts()
    # Only a lower bound, which a slow machine cannot break. It allows for a first burst of one second's worth.
    assert time.monotonic() - start >= 1
    assert len(origin.requests) == 21


def test_a_handler_that_never_answers_spends_attempts(world, queue, gate):
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.send("hangs", {"Postern-Max-Attempts": "2"})
    trigger(world, queue, origin, ",timeout=200ms")
    queue.wait_for_counts(poison=1)
    assert "did not answer" in queue.poison.next()["error"]


def test_a_trigger_waits_for_its_queue_to_be_created(world, gateway):
    origin, queue = world.origin(), Queue(gateway)
    trigger(world, queue, origin).wait_for_log("no queue orders")
    queue.create().send("at last")
    queue.wait_for_counts()
    assert runs(origin) == [("at last", 1)]


def test_a_trigger_needs_the_right_to_receive(world, gateway, queue):
    origin = world.origin()
    queue.send("private")
    trigger(world, queue, origin, token=gateway.token("listen:*", "send:orders"), wait=False).wait_for_log(
        "receive:orders"
    )
    assert (queue.counts, origin.requests) == ({"ready": 1}, [])


def test_a_trigger_can_handle_a_poison_queue(world, queue):
    origin = world.origin(lambda request: OK if request.target == "/alert" else FAILED)
    sent = queue.send("bad", {"Postern-Max-Attempts": "1"})
    flags = ["--trigger", f"orders={origin.url}/work", "--trigger", f"orders-poison={origin.url}/alert"]
    world.agent(queue.gateway, *flags, token=queue.gateway.token("receive:orders"))
    queue.wait_for_counts()
    assert [request.target for request in origin.requests] == ["/work", "/alert"]
    alert = origin.requests[1].headers
    assert (alert["Postern-Message-Id"], alert["Postern-Poison-Reason"]) == (sent["id"], "max-attempts")
    assert "out of tea" in alert["Postern-Poison-Error"]


def test_a_handler_runs_once_through_ten_leases_and_a_blinking_link(world, gateway, gate):
    queue, link = Queue(gateway).create(lease="100ms"), world.link(gateway)
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.send("slow")
    agent = trigger(world, queue, origin, link=link)
    wait_for(lambda: origin.requests, "the handler to start")
    for times in [2, 3]:
        link.cut()
        let_leases_pass(gateway, 5, "100ms")
        assert queue.receive() == []
        link.mend()
        agent.wait_until_connected(times)
    gate.set()
    queue.wait_for_counts()
    assert runs(origin) == [("slow", 1)]


def test_leases_are_renewed_while_the_handler_runs(world, gate):
    queue = Queue(world.gateway("--link-grace", "2s")).create(lease="100ms")
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.send("slow")
    trigger(world, queue, origin)
    wait_for(lambda: origin.requests, "the handler to start")
    assert queue.receive(wait="4s") == []
    gate.set()
    queue.wait_for_counts()
    assert runs(origin) == [("slow", 1)]


def test_an_agent_whose_lease_was_superseded_cannot_acknowledge(world, gate):
    gateway = world.gateway("--link-grace", "500ms")
    queue, link = Queue(gateway).create(), world.link(gateway)
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.send("slow")
    agent = trigger(world, queue, origin, ",concurrency=2", link=link)
    wait_for(lambda: origin.requests, "the handler to start")
    link.cut()
    taken = queue.next(lease="1h")
    gate.set()
    link.mend()
    agent.wait_until_connected(2)
    queue.send("next")
    queue.wait_for_counts(leased=1)
    assert (bodies(queue.browse()), origin.bodies) == (["slow"], [b"slow", b"next"])
    assert queue.settle("ack", taken) == []


def test_a_gateway_killed_mid_handler_does_not_run_it_again(world, gateway, queue, gate):
    origin = world.origin(lambda _: gate.wait() and OK)
    queue.batch("slow", "next")
    trigger(world, queue, origin)
    wait_for(lambda: origin.requests, "the handler to start")
    gateway.kill()
    gate.set()
    gateway.start()
    queue.wait_for_counts()
    assert runs(origin) == [("slow", 1), ("next", 1)]


def test_an_unreachable_then_busy_handler_spends_no_attempts(world, gateway):
    queue = Queue(gateway).create(max_attempts=1, retry_delay="10ms", retry_delay_max="20ms")
    statuses = iter([503, 502, 429, 503, 503, 503])
    origin = world.origin(lambda _: (next(statuses, 200), b""), started=False)
    queue.batch("first", "second")
    trigger(world, queue, origin).wait_for_log("(?i)refused|unreachable|cannot (reach|connect)")
    let_leases_pass(gateway, 1, "500ms")
    assert "poison" not in queue.counts
    origin.start()
    queue.wait_for_counts()
    assert runs(origin) == [("first", 1)] * 7 + [("second", 1)]


def test_a_busy_handler_spends_attempts_once_patience_is_over(world, gateway):
    queue = Queue(gateway).create(max_attempts=2, retry_delay="10ms", retry_delay_max="20ms", patience="300ms")
    origin = world.origin(lambda _: (503, b""))
    trigger(world, queue, origin)
    queue.send("never")
    queue.wait_for_counts(poison=1)
    assert runs(origin)[-2:] == [("never", 1), ("never", 2)]


def test_back_off_survives_a_restart_of_both_ends(world, gateway, queue):
    origin = world.origin(lambda _: (503, b"", [("Retry-After", "1800")]))
    queue.batch("first", "second")
    agent = trigger(world, queue, origin)
    queue.wait_for_counts(delayed=1, ready=1)
    # Commits are in order, so once this one is answered, the back-off is on disk too.
    Queue(gateway, "barrier").create()
    agent.kill(), gateway.kill()
    gateway.start(), agent.start().wait_until_connected()
    let_leases_pass(gateway, 1, "500ms")
    assert (queue.counts, runs(origin)) == ({"delayed": 1, "ready": 1}, [("first", 1)])


def test_a_message_is_poisoned_and_redriven_at_one_subscriber_alone(world, gateway):
    topic, mended = Topic(gateway).create(), threading.Event()
    queues = [topic.subscribe(name, retry_delay="10ms") for name in "abc"]
    picky = world.origin(lambda request: FAILED if request.body == b"odd" and not mended.is_set() else OK)
    origins = [picky, world.origin(), world.origin()]
    for queue, origin in zip(queues, origins, strict=True):
        trigger(world, queue, origin)
    topic.batch(*({"body": body, "idempotency_key": body} for body in ["before", "odd", "after"]))
    queues[0].wait_for_counts(poison=1)
    assert bodies(wait_for(queues[0].poison.browse)) == ["odd"]
    mended.set()
    assert queues[0].redrive() == 1
    for queue in queues:
        queue.wait_for_counts()
    assert runs(picky) == [("before", 1), *(("odd", n) for n in range(1, 6)), ("after", 1), ("odd", 1)]
    assert origins[1].bodies == origins[2].bodies == [b"before", b"odd", b"after"]
