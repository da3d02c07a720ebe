"""The rules of a queue: order, leases, retries, poison, deduplication and quotas."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for
from queue_client import Queue, bodies, refused


@pytest.fixture
def queue(gateway):
    return Queue(gateway).create(lease="1h")


def test_a_put_creates_with_defaults_then_changes_only_what_it_names(gateway):
    queue = Queue(gateway).create()
    defaults = {"lease": "30s", "max_attempts": 5, "retry_delay": "1s", "retry_delay_max": "1h", "ttl": None}
    defaults |= {"dedup_window": "7d", "max_bytes": 10 << 30, "when_full": "refuse", "keep": "all"}
    assert queue.call("GET").items() >= defaults.items()
    queue.send("kept")
    queue.call("PUT", "", {"lease": "7d"})
    queue.call("PUT", "", {"retry_delay": 90})
    shown = queue.call("PUT")
    assert (shown["lease"], shown["max_attempts"]) == ("7d", 5)
    assert shown["counts"] == {"ready": 1, "leased": 0, "delayed": 0, "poison": 0}
    assert shown["oldest_age"] >= 0


def test_names_are_folded_and_may_hold_slashes(gateway):
    Queue(gateway, "EU%2FOrders").create().send("one")
    assert bodies(Queue(gateway, "eu%2Forders").receive()) == ["one"]
    assert [queue["name"] for queue in gateway.api("GET", "queues")["queues"]] == ["eu/orders"]


def test_deleting_takes_the_messages_and_the_poison_queue(queue):
    queue.batch("bad", "good")
    queue.settle("reject", queue.next())
    queue.call("DELETE", status=204)
    refused(queue.request("POST", "/messages", "x"), 404, "orders")
    refused(queue.poison.request("GET"), 404)
    assert queue.create().counts == {}


def test_messages_come_first_in_first_out(queue):
    sent = [queue.send("0"), *queue.batch(*map(str, range(1, 999)))["messages"], queue.send("999")]
    received = queue.receive(max=7) + queue.receive()
    assert bodies(received) == list(map(str, range(1000)))
    assert [(m["id"], m["sequence"]) for m in received] == [(m["id"], m["sequence"]) for m in sent]
    assert queue.counts == {"leased": 1000}
    assert queue.settle("ack", *received) == []
    assert queue.counts == {}


def test_bodies_and_properties_come_back_as_sent(queue):
    binary = bytes(range(256))
    queue.send("żółw\0\r\n".encode(), {"Content-Type": "text/x-pet", "Postern-Property-Age": "07", "Postern-Key": "k"})
    queue.send(binary)
    queue.send(b"")
    properties = {"Text": "7", "whole": 2**53 + 1, "real": 1.5, "flag": True}
    queue.batch({"body_base64": "aGk=", "properties": properties})
    text, raw, empty, typed = queue.receive()
    assert (text["body"], text["content_type"], text["key"]) == ("żółw\0\r\n", "text/x-pet", "k")
    assert text["properties"] == {"age": "07"}
    assert "body" not in raw and base64.b64decode(raw["body_base64"]) == binary
    assert empty["body"] == ""
    assert (typed["body"], typed["properties"]) == ("hi", properties)


def test_a_receive_acknowledges_first_and_then_waits(queue):
    queue.send("first")
    first = queue.next()
    assert queue.receive(wait="50ms") == []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.next, ack=[first["lease"]])
        queue.wait_for_counts()
        queue.send("second")
        assert waiting.result()["body"] == "second"


def test_competing_receivers_get_each_message_once(queue):
    queue.batch(*map(str, range(300)))

    def drain(_):
        got, held = [], []
        while held := queue.receive(max=5, ack=[message["lease"] for message in held]):
            got += bodies(held)
        return got

    with ThreadPoolExecutor(6) as pool:
        assert sorted(int(body) for got in pool.map(drain, range(6)) for body in got) == list(range(300))
    assert queue.counts == {}


def test_a_late_ack_counts_unless_someone_has_leased_it_since(queue):
    queue.call("PUT", "", {"retry_delay": "1h"})
    queue.send("late")
    late = queue.next(lease="10ms")
    queue.wait_for_counts(ready=1)
    assert queue.settle("ack", late) == []
    assert queue.counts == {}

    queue.send("taken")
    old, new = queue.next(lease="10ms"), queue.next()
    assert (new["id"], old["attempt"], new["attempt"]) == (old["id"], 1, 2)
    for verb in ["ack", "renew", "release", "reject"]:
        assert queue.settle(verb, old) == [old["lease"]]
    assert queue.counts == {"leased": 1}
    assert queue.settle("ack", new) == []


def test_a_renewed_lease_outlasts_its_twin(queue):
    queue.batch("renewed", "left")
    renewed, _ = queue.receive(lease="1s")
    assert queue.settle("renew", renewed, lease="7d") == []
    assert queue.next()["body"] == "left"
    assert queue.settle("ack", renewed) == []


def test_a_lease_settles_nothing_in_another_queue(gateway, queue):
    other = Queue(gateway, "other").create(lease="1h")
    queue.send("a"), other.send("b")
    mine, _ = queue.next(), other.next()
    assert other.settle("ack", mine, {"lease": "nonsense"}) == [mine["lease"], "nonsense"]
    assert queue.counts == other.counts == {"leased": 1}


def test_release_applies_the_retry_delay_unless_told_another(queue):
    queue.call("PUT", "", {"retry_delay": "1h"})
    queue.batch("queue's delay", "release's delay")
    queue.send("own delay", {"Postern-Retry-Delay": "1ms"})
    first, second, third = queue.receive()
    queue.settle("release", first, third)
    queue.settle("release", second, delay=0)
    queue.wait_for_counts(ready=2, delayed=1)
    assert bodies(queue.receive()) == ["release's delay", "own delay"]


@pytest.mark.parametrize(
    "settings, headers, attempts",
    [({}, {}, 5), ({"max_attempts": 2}, {}, 2), ({"max_attempts": 2}, {"Postern-Max-Attempts": "7"}, 7)],
)
def test_running_out_of_attempts_poisons_with_the_last_error(queue, settings, headers, attempts):
    queue.call("PUT", "", {"retry_delay": "1ms"} | settings)
    sent = queue.send("bad", headers)
    for attempt in range(1, attempts + 1):
        message = queue.next()
        assert message["attempt"] == attempt
        queue.settle("release", message, error=f"failure {attempt}")
    assert queue.counts == {"poison": 1}
    [kept] = queue.poison.browse()
    assert (kept["id"], kept["reason"], kept["error"]) == (sent["id"], "max-attempts", f"failure {attempts}")


def test_the_retry_delay_doubles_up_to_its_maximum(gateway):
    def fail(queue, times):
        queue.send("bad")
        for _ in range(times):
            queue.settle("release", queue.next())
        assert queue.next()["attempt"] == times + 1

    start = time.monotonic()
    fail(Queue(gateway, "doubling").create(retry_delay="50ms"), 4)
    assert time.monotonic() - start >= 0.7
    # Without the maximum, the last of these waits would be minutes long.
    fail(Queue(gateway, "capped").create(retry_delay="1ms", retry_delay_max="5ms", max_attempts=30), 20)


def test_leases_that_run_out_spend_attempts(queue):
    queue.send("crashes its receiver", {"Postern-Max-Attempts": "2"})
    queue.next(lease="10ms"), queue.next(lease="10ms")
    queue.wait_for_counts(poison=1)


def test_nothing_expires_or_runs_out_of_attempts_in_poison(queue):
    queue.call("PUT", "", {"ttl": "10ms", "max_attempts": 1})
    queue.send("stale")
    for _ in range(7):
        message = queue.poison.next()
        assert (message["body"], message["reason"]) == ("stale", "expired")
        assert queue.poison.settle("release", message, delay="10ms") == []
    queue.poison.settle("ack", queue.poison.next())
    assert queue.counts == {}


def test_rejected_messages_are_redriven_to_the_back_some_or_all(queue):
    queue.batch("a", "b", "c", "waiting")
    a, b, c = queue.receive(max=3)
    queue.settle("reject", a, b, c, error="no such customer")
    assert {(m["reason"], m["error"]) for m in queue.poison.browse()} == {("rejected", "no such customer")}
    assert queue.redrive(ids=[]) == 0
    assert queue.redrive(ids=[b["id"]]) == 1
    assert queue.redrive() == 2
    assert [(m["body"], m["attempt"]) for m in queue.receive()] == [("waiting", 1), ("b", 1), ("a", 1), ("c", 1)]


def test_a_delayed_message_holds_up_no_other(queue):
    queue.send("tomorrow", {"Postern-Delay": "1d"})
    queue.batch({"body": "soon", "delay": 0.1})
    assert queue.next()["body"] == "soon"
    assert queue.counts == {"delayed": 1, "leased": 1}


def test_expired_messages_can_be_dropped_and_are_counted(queue):
    queue.call("PUT", "", {"on_expiry": "drop"})
    queue.send("fresh"), queue.send("stale", {"Postern-TTL": "10ms"})
    queue.wait_for_counts(ready=1)
    assert queue.call("GET")["dropped"] == 1


def test_a_key_goes_to_one_holder_at_a_time_in_order(queue):
    queue.batch(*({"body": body, "key": body[0]} for body in ["a1", "a2", "b1", "a3"]))
    a1, b1 = queue.next(), queue.next()
    assert (bodies([a1, b1]), queue.receive()) == (["a1", "b1"], [])
    queue.settle("release", a1, delay="100ms")
    again = queue.next()
    assert again["body"] == "a1"
    queue.settle("reject", again)
    a2 = queue.next()
    assert bodies([a2, queue.next(ack=[a2["lease"]])]) == ["a2", "a3"]


def test_latest_per_key_replaces_only_what_is_waiting(queue):
    queue.call("PUT", "", {"keep": "latest-per-key"})
    queue.send("a1", {"Postern-Key": "a"})
    held = queue.next()
    queue.batch(*({"body": body, "key": body[0]} for body in ["a2", "b1", "a3"]), "no key", "no key")
    assert queue.settle("ack", held) == []
    assert bodies(queue.receive()) == ["b1", "a3", "no key", "no key"]


def test_an_idempotency_key_belongs_to_its_sender_and_outlives_the_message(gateway, queue):
    ann, ann_again, bob = (Queue(gateway, token=gateway.token("send:orders", subject=s)) for s in ["ann", "ann", "bob"])
    key = {"Idempotency-Key": "order-1"}
    first = ann.send("tea", key)
    queue.settle("ack", queue.next())
    assert ann_again.send("tea", key) == first | {"duplicate": True}
    refused(ann.request("POST", "/messages", "coffee", key), 422)
    assert "duplicate" not in bob.send("coffee", key)
    assert bodies(queue.receive()) == ["coffee"]


def test_racing_repeats_store_one_message(queue):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: queue.send("tea", {"Idempotency-Key": "k"}), range(24)))
    assert len({reply["id"] for reply in replies}) == sum("duplicate" not in reply for reply in replies) == 1
    assert queue.counts == {"ready": 1}


def test_a_key_is_forgotten_after_the_dedup_window(queue):
    queue.call("PUT", "", {"dedup_window": "100ms"})
    first = queue.send("tea", {"Idempotency-Key": "k"})
    wait_for(lambda: queue.send("tea", {"Idempotency-Key": "k"})["id"] != first["id"], "a new message")
    assert queue.counts == {"ready": 2}


def test_browsing_leases_nothing_and_purging_takes_every_state(queue):
    sent = queue.batch("held", "ready", {"body": "later", "delay": "1h"})["messages"]
    held = queue.next()
    assert [(m["state"], m.get("lease")) for m in queue.browse()] == [(s, None) for s in ["leased", "ready", "delayed"]]
    assert bodies(queue.browse(f"from={sent[1]['sequence']}&max=1")) == ["ready"]
    assert queue.counts == {"ready": 1, "leased": 1, "delayed": 1}
    assert queue.call("DELETE", "/messages") == {"purged": 3}
    assert (queue.counts, queue.settle("renew", held)) == ({}, [held["lease"]])


def test_a_full_queue_refuses_until_it_and_its_poison_are_drained(queue):
    queue.call("PUT", "", {"max_bytes": 25_000})
    big = "x" * 10_000
    queue.batch(big, big)
    refused(queue.request("POST", "/batch", {"messages": [{"body": "fits"}, {"body": big}]}), 429, "orders")
    assert queue.counts == {"ready": 2}
    queue.settle("reject", queue.next())
    refused(queue.request("POST", "/messages", big), 429)
    queue.poison.settle("ack", queue.poison.next())
    queue.send(big)


def test_drop_oldest_makes_room_and_counts_it(queue):
    queue.call("PUT", "", {"max_bytes": 25_000, "when_full": "drop-oldest"})
    for letter in "abcde":
        queue.send(letter * 10_000)
    assert queue.request("POST", "/messages", "x" * 30_000).status in (413, 429)
    assert [body[0] for body in bodies(queue.browse())] == ["d", "e"]
    assert queue.call("GET")["dropped"] == 3


def test_an_idle_queue_is_deleted_but_not_one_that_is_waited_on(gateway, queue):
    queue.send("first")
    lease = queue.next()["lease"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.next, ack=[lease])
        queue.wait_for_counts()
        queue.call("PUT", "", {"delete_after_idle": "1s"})
        Queue(gateway, "idle").create(delete_after_idle="1500ms")
        wait_for(lambda: "idle" not in [q["name"] for q in gateway.api("GET", "queues")["queues"]], "the deletion")
        queue.send("second")
        assert waiting.result()["body"] == "second"


def test_each_right_opens_only_its_own_requests(gateway, queue):
    sender, receiver = (Queue(gateway, token=gateway.token(f"{action}:orders")) for action in ["send", "receive"])
    sender.send("one")
    for method, tail in [("POST", "/receive"), ("GET", "/messages"), ("POST", "/redrive"), ("DELETE", ""), ("PUT", "")]:
        refused(sender.request(method, tail), 403)
    for method, tail in [("POST", "/messages"), ("DELETE", "/messages"), ("DELETE", ""), ("PUT", "")]:
        refused(receiver.request(method, tail), 403)
    receiver.settle("reject", receiver.next())
    assert receiver.poison.next()["body"] == "one"
