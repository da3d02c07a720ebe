"""Bad input gets a 4xx that names what is wrong, and changes nothing."""

import pytest
from queue_client import Queue, Topic, refused

MIB = 1 << 20


@pytest.fixture
def queue(gateway):
    return Queue(gateway).create()


def test_a_bad_setting_is_named_and_no_setting_changes(gateway, queue):
    before, new = queue.call("GET"), Queue(gateway, "new")
    for field, values in {
        "leese": ["30s", None],
        "lease": ["8d", 0, -1, "soon", "", True, [], 1e300],
        "max_attempts": [0, -1, "five", 1.5, 2**40],
        "retry_delay": ["-1s", {}],
        "ttl": [0, "1 fortnight"],
        "max_bytes": [0, -5, "lots", "99999999999999GiB"],
        "when_full": ["drop", 1],
        "keep": ["latest"],
        "on_expiry": ["keep"],
        "filter": ["a = 1"],
    }.items():
        for value in values:
            for target in [queue, new]:
                refused(target.request("PUT", "", {"dedup_window": "1h", field: value}), 400, field)
    assert queue.call("GET") == before
    refused(new.request("GET"), 404)


def test_bad_names_are_refused(gateway):
    for name in ["-a", ".a", "a%20b", "a*", "%C3%A9", "a%00", "%FF", "a" * 261]:
        response = Queue(gateway, name).request("PUT")
        assert (response.status, response.code) == (400, "invalid-name"), name
    longest = Queue(gateway, "a" * 260).create()
    longest.send("bad")
    longest.settle("reject", longest.next())
    assert len(longest.poison.browse()) == 1


def test_names_that_clash_get_a_409(gateway, queue):
    Topic(gateway).create().subscribe("eu")
    Queue(gateway, "prices-us").create()
    refused(Topic(gateway, "orders").request("PUT"), 409, "orders")
    refused(Topic(gateway, "orders-poison").request("PUT"), 409)
    refused(Topic(gateway, "prices-eu").request("PUT"), 409)
    refused(Queue(gateway, "prices").request("PUT"), 409, "prices")
    refused(Topic(gateway).request("PUT", "/subscriptions/us"), 409, "prices-us")
    assert queue.poison.request("PUT").status in (200, 201)


def test_a_bad_header_is_named(queue):
    for name, value in [
        ("Postern-Delay", "tomorrow"),
        ("Postern-Delay", "-1"),
        ("Postern-TTL", "0"),
        ("Postern-Max-Attempts", "0"),
        ("Postern-Max-Attempts", "many"),
        ("Postern-Retry-Delay", "NaN"),
        ("Postern-Key", "k" * 2000),
        ("Postern-Key", b"\xff"),
        ("Idempotency-Key", "k" * 20_000),
        ("Postern-Dealy", "5s"),
    ]:
        response = queue.request("POST", "/messages", "x", {name: value})
        refused(response, 400)
        assert name.lower().removeprefix("postern-") in response.json["detail"].lower().replace("_", "-")
    assert queue.counts == {}


def test_one_bad_message_refuses_its_batch_by_place_and_field(queue):
    good = {"body": "good", "idempotency_key": "k"}
    for bad, field, status in [
        ({}, "body", 400),
        ({"body": {"an": "object"}}, "body", 400),
        ({"body": "a", "body_base64": "YQ=="}, "body_base64", 400),
        ({"body_base64": "!!"}, "body_base64", 400),
        ({"body": "a", "dealy": 1}, "dealy", 400),
        ({"body": "a", "delay": "x"}, "delay", 400),
        ({"body": "a", "key": 7}, "key", 400),
        ({"body": "a", "key": ""}, "key", 400),
        ({"body": "a", "max_attempts": 0}, "max_attempts", 400),
        ({"body": "a", "properties": {"nested": {}}}, "properties.nested", 400),
        ({"body": "a", "properties": {str(n): n for n in range(200)}}, "properties", 413),
        ({"body": "a" * (MIB + 1)}, "body", 413),
    ]:
        refused(queue.request("POST", "/batch", {"messages": [good, bad]}), status, "messages[1]", field)
    assert queue.counts == {}
    assert "duplicate" not in queue.batch(good)["messages"][0]


def test_a_reused_key_with_another_body_refuses_the_whole_batch(queue):
    queue.send("tea", {"Idempotency-Key": "old"})
    for key in ["old", "new"]:
        messages = [{"body": "milk", "idempotency_key": "new"}, {"body": "coffee", "idempotency_key": key}]
        refused(queue.request("POST", "/batch", {"messages": messages}), 422)
    assert queue.counts == {"ready": 1}


def test_malformed_json_is_a_400_on_every_route(queue):
    for body in [b"{", b"7", b"\xff\xfe", b"[" * 100_000, b"{} {}", b"max=1"]:
        for verb in ["batch", "receive", "ack", "renew", "release", "reject", "redrive"]:
            refused(queue.request("POST", f"/{verb}", body), 400)
        refused(queue.request("PUT", "", body), 400)


def test_a_bad_request_settles_nothing(queue):
    queue.send("held")
    leases = [queue.next(lease="1h")["lease"]]
    for verb, body, field in [
        ("receive", {"ack": leases, "max": 0}, "max"),
        ("receive", {"ack": leases, "max": 1001}, "max"),
        ("receive", {"ack": leases, "wait": "long"}, "wait"),
        ("receive", {"ack": leases, "lease": "8d"}, "lease"),
        ("receive", {"ack": leases[0]}, "ack"),
        ("ack", {}, "leases"),
        ("ack", {"leases": [*leases, 7]}, "leases[1]"),
        ("ack", {"leases": leases, "delay": 1}, "delay"),
        ("renew", {"leases": leases, "lease": 0}, "lease"),
        ("release", {"leases": leases, "delay": "x"}, "delay"),
        ("reject", {"leases": leases, "error": 7}, "error"),
        ("redrive", {"ids": "all"}, "ids"),
        ("redrive", {"id": ["x"]}, "id"),
    ]:
        refused(queue.request("POST", f"/{verb}", body), 400, field)
    for field in ["from", "max", "limit"]:
        refused(queue.request("GET", f"/messages?{field}=x"), 400, field)
    assert queue.counts == {"leased": 1}


def test_size_limits_are_exact(world):
    queue = Queue(world.gateway("--max-message-bytes", "1000", "--max-batch-bytes", "3000")).create()
    refused(queue.request("POST", "/messages", "x" * 1001), 413)
    refused(queue.request("POST", "/messages", iter([b"x" * 600] * 2)), 413)
    refused(queue.request("POST", "/batch", {"messages": [{"body": "x" * 1000}] * 3 + [{"body": "x"}]}), 413)
    assert queue.counts == {}
    queue.send("x" * 1000)
    queue.batch(*["x" * 1000] * 3)


def test_default_limits_are_a_mebibyte_and_a_thousand_messages(queue):
    refused(queue.request("POST", "/messages", "x" * (MIB + 1)), 413)
    refused(queue.request("POST", "/batch", {"messages": [{"body": "x"}] * 1001}), 413, "messages")
    queue.send("x" * MIB)
    assert [len(message["body"]) for message in queue.receive()] == [MIB]


def test_huge_durations_are_refused_or_kept_but_never_wrap_round(queue):
    for field in ["delay", "ttl", "retry_delay"]:
        for value in [2**63, 2**64 - 1, 1e18, "9999999999d"]:
            response = queue.request("POST", "/batch", {"messages": [{"body": field, field: value}]})
            if response.status != 201:
                refused(response, 400, field)
    assert "delay" not in [message["body"] for message in queue.receive()]
    assert "poison" not in queue.counts
