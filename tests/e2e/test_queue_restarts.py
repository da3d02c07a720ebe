"""What a queue still knows after its gateway is killed."""

import http.client
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from harness import request, wait_for
from queue_client import Queue, Topic, bodies


def restart(gateway):
    gateway.kill()
    gateway.start()


def test_every_state_and_setting_survives(gateway):
    queue = Queue(gateway).create(lease="1h", retry_delay="1h", max_attempts=9)
    queue.batch("acked", "rejected", "released", {"body": "held", "key": "k"}, {"body": "behind", "key": "k"})
    acked, rejected, released, held = queue.receive(max=4)
    queue.batch({"body": "later", "delay": "1h"}, {"body": "ready", "properties": {"n": 1}, "content_type": "a/b"})
    queue.settle("reject", rejected, error="no")
    queue.settle("release", released, error="not now")
    queue.settle("ack", acked)

    def state():
        return queue.call("GET") | {"oldest_age": 0}, queue.browse(), queue.poison.browse()

    before = state()
    restart(gateway)
    assert state() == before
    assert bodies(queue.receive()) == ["ready"]
    assert queue.settle("ack", held) == []
    assert bodies(queue.receive()) == ["behind"]


def test_timers_run_on_and_attempts_are_remembered_over_a_stop(gateway):
    queue = Queue(gateway).create(lease="1h")
    queue.batch("held", {"body": "delayed", "delay": "1s"}, {"body": "stale", "ttl": "1s"})
    queue.next(lease="1s")
    # Only a clean stop is sure to have stored a lease this young.
    gateway.stop()
    gateway.start()
    queue.wait_for_counts(ready=2, poison=1)
    assert [(m["body"], m["attempt"]) for m in queue.receive()] == [("held", 2), ("delayed", 1)]


def test_a_lease_from_before_a_kill_counts_only_if_nobody_has_leased_it_since(gateway):
    queue = Queue(gateway).create(lease="1h")
    queue.batch("taken again", "left alone")
    superseded, late = queue.receive(lease="200ms")
    restart(gateway)
    queue.wait_for_counts(ready=2)
    current = queue.next()
    assert queue.settle("ack", superseded, late) == [superseded["lease"]]
    assert queue.counts == {"leased": 1}
    assert queue.settle("ack", current) == []


def test_purges_deletions_and_redrives_are_not_undone(gateway):
    purged, deleted, redriven = queues = [Queue(gateway, name).create() for name in ["purged", "deleted", "redriven"]]
    for queue in queues:
        queue.batch("a", "b")
    purged.call("DELETE", "/messages")
    deleted.call("DELETE", status=204)
    redriven.settle("reject", redriven.next())
    redriven.redrive()
    restart(gateway)
    assert purged.counts == deleted.create().counts == {}
    assert (bodies(redriven.browse()), redriven.counts) == (["b", "a"], {"ready": 2})


def test_an_emptied_queue_reuses_no_sequence_number(gateway):
    queue = Queue(gateway).create()
    last = queue.send("first")
    queue.settle("ack", queue.next())
    restart(gateway)
    assert queue.send("second")["sequence"] > last["sequence"]


@pytest.mark.parametrize("through_topic", [False, True])
def test_a_send_whose_reply_was_lost_in_a_kill_is_stored_once(world, gateway, through_topic):
    target = (Topic if through_topic else Queue)(gateway).create()
    queue = target.subscribe("a") if through_topic else target
    link, key = world.link(gateway), {"Idempotency-Key": "order-1"}
    connection = http.client.HTTPConnection("127.0.0.1", link.port, timeout=30)
    connection.request("GET", "/healthz")
    connection.getresponse().read()
    link.mute("down")
    connection.request("POST", f"/v1/{target.path}/messages", "tea", key | {"Authorization": f"Bearer {target.token}"})
    [stored] = wait_for(queue.browse, "the message")
    # Commits are in order, so once this one is answered, the send is on disk too.
    Queue(gateway, "barrier").create()
    restart(gateway)
    connection.close()

    receipt = target.send("tea", key)
    assert (receipt["id"], receipt["sequence"], receipt["duplicate"]) == (stored["id"], stored["sequence"], True)
    assert queue.browse() == [stored]


def test_senders_that_retry_through_kills_lose_and_repeat_nothing(gateway):
    queue, receipts, is_over = Queue(gateway).create(lease="1h"), {}, False

    def attempt(body):
        with suppress(OSError, http.client.HTTPException):
            key = {"Idempotency-Key": body}
            return request(gateway.port, "POST", f"/v1/{queue.path}/messages", body, token=queue.token, headers=key)

    def keep_sending(sender):
        for number in itertools.takewhile(lambda _: not is_over, itertools.count()):
            body = f"{sender}-{number}"
            response = wait_for(lambda body=body: attempt(body), "the gateway")
            assert response.status == 201, response.body
            receipts[body] = response.json["id"], response.json["sequence"]

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(keep_sending, sender) for sender in range(4)]
        try:
            for _ in range(4):
                goal = len(receipts) + 40
                wait_for(lambda goal=goal: len(receipts) >= goal, "more receipts")
                restart(gateway)
        finally:
            is_over = True
        for sender in senders:
            sender.result()

    stored = [message for page in iter(queue.receive, []) for message in page]
    assert {m["body"]: (m["id"], m["sequence"]) for m in stored} == receipts
    assert len(stored) == len({m["sequence"] for m in stored}) == len(receipts)
