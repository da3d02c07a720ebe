"""Which calls are stored, in what order they run, and what their receipts give."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from hashlib import sha256

import pytest
from harness import wait_for
from shop import ASYNC, Gate, Shop

WRITES = ["POST", "PUT", "PATCH", "DELETE"]


def offline_by(world, cause, **settings):
    """Returns the shop, and what brings it back."""
    shop = Shop(world, **settings)
    if cause == "service-offline":
        return shop, shop.connect
    shop.origin.stop()
    return shop.connect(), shop.origin.start


each_outage = pytest.mark.parametrize("cause", ["service-offline", "origin-unreachable"])


def test_a_live_call_is_not_stored_deduplicated_or_retried(world):
    shop = Shop(world, lambda request: (500, b"broken")).connect()

    for _ in range(2):
        response = shop.call(body=b"order", headers={"Idempotency-Key": "same"})
        assert (response.status, response.body, response.code) == (500, b"broken", None)

    assert shop.origin.bodies == [b"order"] * 2
    assert "Postern-Call-Id" not in shop.origin.requests[0].headers
    assert shop.holds_nothing()


@each_outage
def test_writes_are_stored_while_offline_and_run_on_return(world, cause):
    shop, come_back = offline_by(world, cause)
    accepted = [shop.call(method, "/orders?x=1", method.encode()) for method in WRITES]
    calls = [response.json["id"] for response in accepted]
    for call, response in zip(calls, accepted, strict=True):
        assert (response.status, response.headers["Location"]) == (202, f"/v1/calls/{call}")
        assert response.json["state"] == "queued"
    assert accepted[0].json["reason"] == cause
    assert shop.ask(f"{calls[0]}/response").status == 409

    come_back()

    assert [shop.response(call).body.decode() for call in calls] == WRITES
    for call, method, request in zip(calls, WRITES, shop.origin.requests, strict=True):
        assert (request.method, request.target) == (method, "/orders?x=1")
        assert (request.headers["Postern-Call-Id"], request.headers["Postern-Attempt"]) == (call, "1")
        assert datetime.fromisoformat(request.headers["Postern-Queued-At"]).tzinfo
        expected = {"id": call, "service": "shop", "state": "done", "attempts": 1, "response": {"status": 200}}
        assert shop.ask(call).json.items() >= expected.items()


@each_outage
def test_calls_that_cannot_use_a_receipt_are_refused_while_offline(world, cause):
    shop, _ = offline_by(world, cause)
    for method, headers in [
        ("GET", {}),
        ("HEAD", {}),
        ("OPTIONS", {}),
        ("GET", {"Connection": "Upgrade", "Upgrade": "websocket"} | ASYNC),
        ("POST", {"Content-Type": "application/grpc"}),
        ("POST", {"Sec-Fetch-Mode": "navigate"}),
        ("POST", {"Upgrade-Insecure-Requests": "1"}),
    ]:
        response = shop.call(method, headers=headers)
        assert (response.status, response.code) == (503, "service-offline"), (method, headers)
        assert int(response.headers["Retry-After"]) > 0
    assert shop.holds_nothing()


@pytest.mark.parametrize("settings", [{"offline": "fail"}, {"public": True}], ids=["set to fail", "public"])
def test_a_service_that_does_not_queue_stores_nothing(world, settings):
    shop = Shop(world, **settings)
    for headers in [{}, ASYNC]:
        response = shop.call(headers=headers)
        assert (response.status, response.code, response.json["outcome"]) == (503, "service-offline", "not-carried-out")
    assert shop.holds_nothing()
    assert shop.connect().call(headers=ASYNC).status == 200


@pytest.mark.parametrize("chunked", [False, True], ids=["sized", "chunked"])
def test_a_large_body_is_stored_whole_when_the_origin_refuses(world, chunked):
    shop, come_back = offline_by(world, "origin-unreachable")
    pieces = [random.randbytes(100_000) for _ in range(80)]
    call = shop.store(iter(pieces) if chunked else b"".join(pieces))

    come_back()

    assert sha256(shop.response(call).body).digest() == sha256(b"".join(pieces)).digest()
    assert len(shop.origin.requests) == 1


def test_prefer_async_stores_any_method_even_when_online(world):
    shop = Shop(world, lambda request: (200, request.method.encode())).connect()
    for method in ["GET", "POST"]:
        accepted = shop.call(method, headers=ASYNC)
        assert (accepted.status, accepted.headers["Preference-Applied"]) == (202, "respond-async")
        assert shop.response(accepted.json["id"]).body == method.encode()


def test_prefer_wait_gives_the_real_response_only_if_it_comes_in_time(world):
    shop = Shop(world, gate := Gate(b"slow")).connect()
    quick = shop.call(body=b"quick", headers={"Prefer": "respond-async, wait=25"})
    assert (quick.status, quick.body) == (200, b"quick")

    slow = shop.store(b"slow", headers={"Prefer": "respond-async, wait=1"})
    wait_for(lambda: shop.receipt(slow)["state"] == "running")
    gate.open()
    assert shop.response(slow).body == b"slow"


def test_a_write_waits_for_the_callers_stored_writes_and_nothing_else_does(world):
    shop = Shop(world, gate := Gate(b"first"), "--hold-timeout", "200ms")
    shop.store(b"first")
    shop.connect().wait_for_requests(1)

    # A new token with the same subject is the same caller.
    second = shop.store(b"second", token=shop.gateway.token("call:*", subject="till"))
    assert shop.call("GET", body=b"read").status == 200
    assert shop.call(body=b"other", token=shop.gateway.token("call:*", subject="other")).status == 200
    assert shop.origin.bodies == [b"first", b"read", b"other"]

    gate.open()
    assert shop.response(second).body == b"second"
    assert shop.call(body=b"third").status == 200
    assert "Postern-Call-Id" not in shop.origin.requests[-1].headers


def test_a_write_that_waits_its_turn_gets_the_real_response(world):
    shop = Shop(world, gate := Gate(b"first"), "--hold-timeout", "25s")
    shop.store(b"first")
    shop.connect().wait_for_requests(1)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(shop.call, body=b"second")
        wait_for(lambda: sum(shop.counts().values()) == 2, "the second write to be stored")
        gate.open()

    assert (held.result().status, held.result().body) == (200, b"second")


def test_writes_that_overlapped_run_side_by_side(world):
    first, both = Gate(b"first"), Gate(b"left", b"right")
    shop = Shop(world, lambda request: first(request) and both(request), "--hold-timeout", "25s")
    shop.store(b"first")
    shop.connect().wait_for_requests(1)

    with ThreadPoolExecutor() as pool:
        held = [pool.submit(shop.call, body=body) for body in both.bodies]
        wait_for(lambda: sum(shop.counts().values()) == 3, "both writes to be stored")
        first.open()
        shop.wait_for_requests(3)
        both.open()

    assert [call.result().body for call in held] == [b"left", b"right"]


def test_writes_run_one_at_a_time_per_key_and_keys_do_not_wait_for_each_other(world):
    shop = Shop(world, gate := Gate(b"a1"))
    calls = {name: shop.store(name.encode(), headers={"Postern-Key": name[0]}) for name in ["a1", "a2", "b1", "b2"]}

    shop.connect()

    assert shop.outcome(calls["b2"])["state"] == "done"
    shop.wait_for_requests(3)
    assert [body for body in shop.origin.bodies if body != b"a1"] == [b"b1", b"b2"]
    gate.open()
    assert shop.response(calls["a2"]).body == b"a2"


def test_a_repeated_idempotency_key_gets_the_first_receipt_online_or_not(world):
    shop, key = Shop(world), {"Idempotency-Key": "order-7"}
    first = shop.store(b"mine", headers=key)
    assert shop.store(b"mine", headers=key) == first
    theirs = shop.store(b"theirs", headers=key, token=shop.gateway.token("call:shop", subject="other"))
    assert theirs != first

    shop.gateway.kill()
    shop.gateway.start()
    shop.connect()
    assert [shop.outcome(call)["state"] for call in (first, theirs)] == ["done", "done"]

    repeat = shop.call(body=b"mine", headers=key)
    assert (repeat.status, repeat.json["id"], repeat.json["state"]) == (202, first, "done")
    assert sorted(shop.origin.bodies) == [b"mine", b"theirs"]


def test_an_idempotency_key_belongs_to_one_service(world):
    shop, key = Shop(world), {"Idempotency-Key": "order-7"}
    shop.gateway.api("PUT", "services/depot")
    token = shop.gateway.token("call:*", subject="till")

    assert shop.store(headers=key) != shop.gateway.request("POST", "/r/depot/", token=token, headers=key).json["id"]


def test_an_anonymous_call_is_open_to_whoever_has_its_id_and_its_key_is_only_passed_on(world):
    shop = Shop(world, public=True, offline="queue")
    calls = [shop.store(b"hello", token=None, headers={"Idempotency-Key": "same"}) for _ in range(2)]
    assert calls[0] != calls[1]

    shop.connect()

    assert shop.ask(f"{calls[1]}/response?wait=25s", token=None).body == b"hello"
    assert [request.headers["Idempotency-Key"] for request in shop.origin.requests] == ["same", "same"]


def test_a_receipt_is_open_only_to_its_caller_and_the_services_manager(world):
    shop = Shop(world)
    call, token = shop.store(b"private"), shop.gateway.token
    expected = {
        token("call:shop", subject="till"): 200,
        token("manage:shop", subject="operator"): 200,
        token("call:*", "listen:*", "send:*", "receive:*", "manage:depot", subject="other"): 403,
        None: 401,
    }
    assert {asker: shop.ask(call, token=asker).status for asker in expected} == expected

    shop.connect().outcome(call)

    for path in [call, f"{call}/response"]:
        assert {asker: shop.ask(path, token=asker).status for asker in expected} == expected
    assert shop.ask("no-such-call").status == 404


def test_a_receipt_is_kept_only_for_its_time(world):
    shop = Shop(world, None, "--receipt-ttl", "200ms").connect()
    call = shop.store(headers=ASYNC)

    wait_for(lambda: shop.ask(call).status == 404, "the receipt to go")
    assert len(shop.origin.requests) == 1


def test_only_a_call_that_was_never_dispatched_can_be_cancelled(world):
    shop = Shop(world, gate := Gate(b"kept"))
    cancelled, kept = shop.store(b"cancelled"), shop.store(b"kept")
    assert shop.ask(cancelled, "DELETE").status == 200

    shop.connect().wait_for_requests(1)
    assert shop.ask(kept, "DELETE").status == 409
    gate.open()
    assert shop.outcome(kept)["state"] == "done"
    assert shop.ask(kept, "DELETE").status == 409

    assert shop.receipt(cancelled)["state"] == "cancelled"
    assert shop.origin.bodies == [b"kept"]


def test_a_call_that_only_met_a_closed_origin_can_be_cancelled(world):
    shop, _ = offline_by(world, "origin-unreachable")
    call = shop.store()

    wait_for(lambda: shop.ask(call, "DELETE").status == 200, "the cancellation to be taken", timeout=15)
    assert shop.holds_nothing()


def test_the_size_limit_is_for_stored_calls_only(world):
    shop = Shop(world, None, "--max-call-bytes", "1KiB")
    for body in [bytes(1025), iter([bytes(1000), bytes(25)])]:
        response = shop.call(body=body)
        assert (response.status, response.code) == (413, "too-large")
    assert shop.holds_nothing()
    at_the_limit = shop.store(bytes(1024))

    assert shop.connect().response(at_the_limit).body == bytes(1024)
    assert shop.call(body=bytes(100_000)).body == bytes(100_000)


def test_an_oversized_response_is_marked_and_never_served_as_if_whole(world):
    shop = Shop(world, lambda request: (201, bytes(1025)), "--max-call-bytes", "1KiB").connect()
    call = shop.store(headers={"Prefer": "respond-async, wait=25"})

    assert shop.outcome(call)["response"] == {"status": 201, "oversized": True}
    assert shop.response(call).code == "response-too-large"
    assert len(shop.origin.requests) == 1


def test_a_full_backlog_refuses_more_and_still_drains(world):
    shop = Shop(world, lambda request: (200, b""), max_bytes="100KiB")
    kept = shop.store(bytes(60_000))

    refused = shop.call(body=bytes(60_000))

    assert (refused.status, refused.code) == (429, "queue-full")
    assert shop.connect().outcome(kept)["state"] == "done"
    assert len(shop.origin.requests) == 1
