"""Signed events: verified on arrival in place of a token, stored, and delivered when the site can take them."""

import base64
import hmac
import json
import time
from datetime import UTC, datetime

import pytest
import standardwebhooks
import stripe
from harness import request, wait_for

SECRET = "whsec_" + base64.b64encode(b"known to provider and site").decode()
OTHER_SECRET = "whsec_" + base64.b64encode(b"known to somebody else").decode()
PROVIDERS = ["github", "stripe", "standard", "hmac"]


def event(event_id):
    # Spaced oddly, so that anything which parsed it and wrote it again would break the signature.
    return f'{{ "id":"{event_id}",\n "object" : "event", "payer": "Zoë" }}'.encode()


def signed(provider, event_id, secret=SECRET, age=0):
    """The headers with which a provider sends `event(event_id)`."""
    body, at = event(event_id), int(time.time()) - age
    digest = hmac.new(secret.encode(), body, "sha256").hexdigest()
    match provider:
        case "github":
            return {"X-Hub-Signature-256": f"sha256={digest}", "X-GitHub-Delivery": event_id}
        case "hmac":
            return {"X-Shop-Signature": digest, "X-Shop-Event": event_id}
        case "stripe":
            digest = hmac.new(secret.encode(), b"%d.%b" % (at, body), "sha256").hexdigest()
            return {"Stripe-Signature": f"t={at},v1={digest}"}
    signature = standardwebhooks.Webhook(secret).sign(event_id, datetime.fromtimestamp(at, UTC), body.decode())
    return {"Webhook-Id": event_id, "Webhook-Timestamp": str(at), "Webhook-Signature": signature}


def declare(gateway, provider, **settings):
    names = {"header": "X-Shop-Signature", "id_header": "X-Shop-Event"} if provider == "hmac" else {}
    webhook = {"provider": provider, "secret": SECRET, "path": "/hook", **names, **settings}
    gateway.api("PUT", "services/shop", {"webhook": webhook})


def deliver(gateway, provider, event_id, **signing):
    return gateway.request("POST", "/r/shop/hook", event(event_id), headers=signed(provider, event_id, **signing))


def bring_online(world, gateway, handler=None):
    origin = world.origin(handler)
    world.agent(gateway, "--expose", f"shop={origin.url}")
    gateway.wait_for_service("shop")
    return origin


def outcome(gateway, response):
    return gateway.api("GET", f"calls/{response.headers['Postern-Call-Id']}?wait=25s")["state"]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_events_are_stored_before_the_answer_and_run_once_each_in_order(world, gateway, provider):
    declare(gateway, provider)
    answers = [deliver(gateway, provider, f"evt_{n}") for n in range(5)]
    assert [answer.status for answer in answers] == [202] * 5
    gateway.kill()
    gateway.start()
    repeat = deliver(gateway, provider, "evt_1", age=30)
    assert (repeat.status, repeat.json["id"], repeat.json["duplicate"]) == (202, answers[1].json["id"], True)

    origin = bring_online(world, gateway)
    assert outcome(gateway, answers[-1]) == "done"
    assert deliver(gateway, provider, "evt_2").json["state"] == "done"
    assert outcome(gateway, deliver(gateway, provider, "evt_5")) == "done"
    assert origin.bodies == [event(f"evt_{n}") for n in range(6)]
    assert {(seen.target, seen.headers["Postern-Caller"]) for seen in origin.requests} == {
        ("/hook", f"webhook:{provider}")
    }


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_bad_or_stale_signature_stores_nothing(world, gateway, provider):
    declare(gateway, provider)
    good = signed(provider, "evt_1")
    refused = [
        deliver(gateway, provider, "evt_1", secret=OTHER_SECRET),
        gateway.request("POST", "/r/shop/hook", event("evt_1")),
        gateway.request("POST", "/r/shop/hook", event("evt_1") + b" ", headers=good),
        gateway.request("POST", "/r/shop/hook", event("evt_1"), headers=dict.fromkeys(good, "")),
        gateway.request("DELETE", "/r/shop/hook", event("evt_1"), headers=good),
    ]
    if provider in ("stripe", "standard"):
        refused += [deliver(gateway, provider, "evt_1", age=age) for age in (600, -600)]
    assert {(response.status, response.code) for response in refused} == {(401, "bad-signature")}

    # Nor did they use up the event's id.
    origin = bring_online(world, gateway)
    assert outcome(gateway, deliver(gateway, provider, "evt_1")) == "done"
    assert origin.bodies == [event("evt_1")]


def test_a_signature_opens_only_the_webhooks_path(world, gateway):
    declare(gateway, "github")
    origin = bring_online(world, gateway)
    for path in ["/", "/admin", "/hook/more", "/hooks", "/hook/../admin"]:
        response = gateway.request("POST", f"/r/shop{path}", event("evt_1"), headers=signed("github", "evt_1"))
        assert response.status in (400, 401), path
    assert origin.requests == []
    assert gateway.request("POST", "/r/shop/admin", token=gateway.token("call:shop")).status == 200


def test_a_provider_gets_the_real_response_while_the_site_is_online(world):
    gateway = world.gateway("--hold-timeout", "25s")
    declare(gateway, "github")
    origin = bring_online(world, gateway, lambda request: (200, b"thanks"))
    headers = signed("github", "evt_1")
    response = gateway.request("POST", "/hook", event("evt_1"), headers=headers | {"Host": "shop.localhost"})
    assert (response.status, response.body) == (200, b"thanks")
    assert {name: origin.requests[0].headers[name] for name in headers} == headers


@pytest.mark.parametrize("online", [False, True])
def test_a_repeat_of_a_failed_event_runs_again(world, gateway, online):
    declare(gateway, "github")
    gateway.api("PUT", "services/shop", {"max_attempts": 1})
    statuses = iter([400 if online else 500, 200])
    if not online:
        first = deliver(gateway, "github", "evt_1")
    origin = bring_online(world, gateway, lambda request: (next(statuses), b""))
    if online:
        first = deliver(gateway, "github", "evt_1")
    outcome(gateway, first)

    second = deliver(gateway, "github", "evt_1")
    assert outcome(gateway, second) == "done"
    assert origin.bodies == [event("evt_1")] * 2
    assert deliver(gateway, "github", "evt_1").json["duplicate"] is True


def test_any_one_of_several_signatures_admits_an_event_while_a_secret_is_rolled(gateway):
    declare(gateway, "standard")
    headers = signed("standard", "evt_1")
    headers["Webhook-Signature"] = f"v1,{base64.b64encode(bytes(32)).decode()} {headers['Webhook-Signature']}"
    assert gateway.request("POST", "/r/shop/hook", event("evt_1"), headers=headers).status == 202
    declare(gateway, "stripe")
    signature = signed("stripe", "evt_2")["Stripe-Signature"].replace(",", f",v1={'0' * 64},v0=old,")
    response = gateway.request("POST", "/r/shop/hook", event("evt_2"), headers={"Stripe-Signature": signature})
    assert response.status == 202


def verify_with_providers_library(provider, seen):
    if provider == "stripe":
        return stripe.Webhook.construct_event(seen.body, seen.headers["Stripe-Signature"], SECRET)["id"]
    return standardwebhooks.Webhook(SECRET).verify(seen.body, dict(seen.headers))["id"]


@pytest.mark.parametrize("provider", ["stripe", "standard"])
@pytest.mark.parametrize("resign", [True, False])
def test_the_providers_library_accepts_a_late_event_only_if_it_is_signed_afresh(world, gateway, provider, resign):
    # Both libraries allow five minutes. A longer tolerance on arrival stands in for hours of waiting.
    declare(gateway, provider, resign=resign, tolerance="4h")
    accepted = deliver(gateway, provider, "evt_1", age=3 * 3600)
    origin = bring_online(world, gateway)
    assert outcome(gateway, accepted) == "done"
    [seen] = origin.requests
    if resign:
        assert verify_with_providers_library(provider, seen) == "evt_1"
    else:
        with pytest.raises((stripe.SignatureVerificationError, standardwebhooks.WebhookVerificationError), match="ime"):
            verify_with_providers_library(provider, seen)


def test_an_event_is_signed_when_it_is_delivered_and_not_when_it_arrives(world, gateway):
    declare(gateway, "stripe", resign=True)
    origin = world.origin(started=False)
    world.agent(gateway, "--expose", f"shop={origin.url}")
    accepted = deliver(gateway, "stripe", "evt_1")
    arrived = time.time()
    wait_for(lambda: time.time() > arrived + 3, "the event to age")
    opened = int(time.time())
    origin.start()
    assert outcome(gateway, accepted) == "done"
    [seen] = origin.requests
    assert verify_with_providers_library("stripe", seen) == "evt_1"
    assert int(seen.headers["Stripe-Signature"].split(",")[0].removeprefix("t=")) >= opened - 1


def test_a_caller_with_a_token_cannot_have_its_own_body_signed(world, gateway):
    declare(gateway, "stripe", resign=True)
    forged = signed("stripe", "evt_1", secret=OTHER_SECRET)
    accepted = gateway.request("POST", "/r/shop/hook", event("evt_1"), headers=forged, token=gateway.token("call:shop"))
    origin = bring_online(world, gateway)
    assert outcome(gateway, accepted) == "done"
    assert origin.requests[0].headers["Stripe-Signature"] == forged["Stripe-Signature"]


def test_a_secret_comes_from_a_file_and_is_never_shown(world, tmp_path):
    path = tmp_path / "hook.secret"
    path.write_text(SECRET + "\n")
    config = f'[services.shop]\nwebhook = {{ provider = "github", secret_file = "{path}", path = "/hook" }}\n'
    gateway = world.gateway(config=config)
    shown = gateway.api("GET", "services/shop")
    assert SECRET not in json.dumps([shown, gateway.api("GET", "services")]) + gateway.log
    # Writing back what was read must not replace the secret with its mask.
    gateway.api("PUT", "services/shop", {"webhook": shown["webhook"]})
    assert deliver(gateway, "github", "evt_1").status == 202


@pytest.mark.parametrize(
    "webhook",
    [
        {"provider": "github", "secret": ""},
        {"provider": "pigeon", "secret": "s"},
        {"provider": "standard", "secret": "not base64!"},
        {"provider": "github", "secret": "s", "path": "hook"},
        {"provider": "github", "secret_file": "postern.toml"},
    ],
)
def test_unusable_settings_are_refused(gateway, webhook):
    response = request(gateway.admin_port, "PUT", "/v1/services/shop", {"webhook": webhook}, token=gateway.admin_token)
    assert response.status == 400
    assert gateway.api("GET", "services")["services"] == []
