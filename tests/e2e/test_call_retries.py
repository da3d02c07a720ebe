"""Stored calls that fail: retries, patience, poison and redrive."""

import json
import time
from email.utils import formatdate

import pytest
from harness import wait_for
from shop import ASYNC, QUICK_RETRIES, Gate, Shop, answers


def test_server_errors_spend_attempts_and_nothing_overtakes_the_retries(world):
    shop = Shop(world, answers(500, 504, 408, 200), **QUICK_RETRIES)
    first, second = shop.store(b"first"), shop.store(b"second")

    assert shop.connect().outcome(second)["state"] == "done"

    assert shop.origin.bodies == [b"first"] * 4 + [b"second"]
    assert [request.headers["Postern-Attempt"] for request in shop.origin.requests] == ["1", "2", "3", "4", "1"]
    assert (shop.receipt(first)["state"], shop.receipt(first)["attempts"]) == ("done", 4)


def test_a_call_that_runs_out_of_attempts_is_poisoned_and_unblocks_the_next(world):
    shop = Shop(world, lambda request: (int(request.body), b"why"), max_attempts=3, **QUICK_RETRIES)
    bad, good = shop.store(b"500"), shop.store(b"200")

    assert shop.connect().outcome(good)["state"] == "done"

    assert shop.origin.bodies == [b"500"] * 3 + [b"200"]
    assert shop.receipt(bad).items() >= {"state": "failed", "attempts": 3, "response": {"status": 500}}.items()
    assert shop.response(bad).body == b"why"
    assert [message["id"] for message in shop.poisoned()] == [bad]


def test_an_origin_that_does_not_answer_in_time_spends_an_attempt(world):
    shop = Shop(world, gate := Gate(b"stuck"), timeout="200ms", max_attempts=2, **QUICK_RETRIES).connect()

    receipt = shop.outcome(shop.store(b"stuck", headers=ASYNC))

    assert (receipt["state"], receipt["attempts"]) == ("failed", 2)
    assert "did not answer" in receipt["error"]
    gate.open()


def test_a_site_that_is_unreachable_and_then_booting_spends_no_attempts(world):
    shop = Shop(world, answers(503, 502, 429, 503, 502, 429, 200), max_attempts=1, **QUICK_RETRIES)
    shop.origin.stop()
    call = shop.store()
    shop.connect().gateway.wait_for_service("shop", "origin-down")
    for _ in range(3):
        shop.agent.stop()
        shop.agent.start().wait_until_connected()
        shop.gateway.wait_for_service("shop", "origin-down")

    shop.origin.start()

    receipt = shop.outcome(call)
    assert (receipt["state"], receipt["attempts"], len(shop.origin.requests)) == ("done", 1, 7)


def test_a_busy_origin_spends_attempts_once_patience_runs_out(world):
    shop = Shop(world, answers(503), patience="300ms", max_attempts=2, **QUICK_RETRIES).connect()

    receipt = shop.outcome(shop.store(headers=ASYNC))

    assert (receipt["state"], receipt["attempts"]) == ("failed", 2)
    assert len(shop.origin.requests) > 2


def test_patience_starts_with_the_first_busy_answer_not_with_the_outage(world):
    shop = Shop(world, answers(503, 200), patience="1s", max_attempts=1, **QUICK_RETRIES)
    call, stored_at = shop.store(), time.monotonic()
    wait_for(lambda: time.monotonic() - stored_at > 1.2, "the outage to outlast patience")

    assert shop.connect().outcome(call)["state"] == "done"


@pytest.mark.parametrize(("status", "as_date"), [(503, False), (500, False), (429, True)])
def test_back_off_honours_retry_after(world, status, as_date):
    times = []

    def handler(request):
        times.append(time.time())
        retry_after = formatdate(times[0] + 2, usegmt=True) if as_date else 1
        return (status, b"", [("Retry-After", retry_after)]) if len(times) == 1 else (200, b"")

    shop = Shop(world, handler, retry_delay="10ms").connect()

    assert shop.outcome(shop.store(headers=ASYNC))["state"] == "done"
    assert times[1] - times[0] >= 0.99


def test_back_off_survives_a_restart(world):
    shop = Shop(world, answers(503, 200, headers=[("Retry-After", 600)])).connect()
    call = shop.store(b"later", headers=ASYNC)
    wait_for(lambda: shop.counts()["delayed"] == 1, "the call to be put off")
    # Its 202 comes after a sync, which covers the back-off too.
    shop.outcome(shop.store(b"before", headers=ASYNC | {"Postern-Key": "other"}))

    shop.gateway.kill()
    shop.gateway.start().wait_for_service("shop")

    assert shop.outcome(shop.store(b"after", headers=ASYNC | {"Postern-Key": "other"}))["state"] == "done"
    assert shop.origin.bodies == [b"later", b"before", b"after"]
    assert (shop.receipt(call)["state"], shop.counts()["delayed"]) == ("queued", 1)


def test_a_refusal_is_poisoned_only_if_no_caller_was_waiting_for_it(world):
    shop = Shop(world, lambda request: (int(request.body), b"no", [("Location", "/login")]))
    calls = {status: shop.store(str(status)) for status in (302, 401, 422)}

    shop.connect()

    for status, call in calls.items():
        assert shop.outcome(call).items() >= {"state": "failed", "attempts": 1, "response": {"status": status}}.items()
    assert shop.call(body=b"404", headers={"Prefer": "respond-async, wait=25"}).status == 404
    assert [message["id"] for message in shop.poisoned()] == list(calls.values())
    assert len(shop.origin.requests) == 4


def test_an_expired_call_is_kept_in_poison_and_a_redrive_runs_it_afresh(world):
    shop = Shop(world, ttl="200ms")
    call = shop.store(b"late")
    wait_for(lambda: shop.receipt(call)["state"] == "expired", "the call to expire")
    shop.gateway.api("PUT", "services/shop", {"ttl": "1h"})
    assert shop.connect().call(body=b"new").status == 200
    assert [message["id"] for message in shop.poisoned()] == [call]

    shop.gateway.cli("call", "redrive", "shop")

    assert shop.response(call).body == b"late"
    assert shop.origin.bodies == [b"new", b"late"]


def test_a_redrive_replaces_headers_of_the_chosen_calls_only(world):
    shop = Shop(world, lambda request: (200 if request.headers["X-Api-Key"] == "fresh" else 401, request.body))
    chosen, left = [shop.store(body, headers={"X-Api-Key": "stale", "Cookie": "old=1"}) for body in (b"a", b"b")]
    assert shop.connect().outcome(left)["state"] == "failed"
    forged = shop.gateway.cli("call", "redrive", "shop", chosen, "-H", "Postern-Caller: boss", check=False)
    assert forged.returncode != 0 and "Postern-Caller" in forged.stderr

    shop.gateway.cli("call", "redrive", "shop", chosen, "-H", "X-Api-Key: fresh", "-H", "Cookie:")

    assert shop.outcome(chosen).items() >= {"state": "done", "attempts": 1, "response": {"status": 200}}.items()
    assert "Cookie" not in shop.origin.requests[-1].headers
    assert shop.origin.bodies == [b"a", b"b", b"a"]
    assert [message["id"] for message in shop.poisoned()] == [left]


def test_only_the_services_manager_sees_stored_calls_and_never_their_credentials(world):
    shop = Shop(world, answers(400)).connect()
    headers = {"Authorization": "Basic hunter2", "Cookie": "id=hunter2", "X-Api-Key": "hunter2"}
    headers |= {"Postern-Authorization": f"Bearer {shop.token}"} | ASYNC
    shop.outcome(shop.store(b"poisoned", path="/pay?key=hunter2", headers=headers))
    shop.agent.stop()
    shop.store(b"waiting", path="/pay?key=hunter2", headers=headers)
    manager = shop.gateway.token("manage:shop")
    worker = shop.gateway.token("send:*", "receive:*", "receive:shop-calls", "receive:shop-calls-poison", "listen:*")

    for queue in ["/v1/queues/shop-calls", "/v1/queues/shop-calls-poison"]:
        [message] = shop.gateway.request("GET", f"{queue}/messages", token=manager).json["messages"]
        assert message["request"]["caller"] == "till" and message["request"]["target"].startswith("/pay")
        assert "hunter2" not in json.dumps(message) and shop.token not in json.dumps(message)
        for method, route in [("GET", "messages"), ("POST", "messages"), ("POST", "receive"), ("POST", "redrive")]:
            assert shop.gateway.request(method, f"{queue}/{route}", {}, token=worker).status == 403, (queue, route)
    listed = shop.gateway.cli("call", "list", "shop").stdout
    assert "/pay" in listed and "hunter2" not in listed
