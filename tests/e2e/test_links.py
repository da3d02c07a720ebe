"""Links that go silent, drop at the worst moment, or outlast a gateway."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for
from shop import ASYNC, Gate, Shop, answers


@pytest.mark.parametrize("directions", [["up"], ["down"], ["up", "down"]], ids="+".join)
def test_both_ends_notice_a_silent_link_and_the_agent_returns_unaided(world, directions):
    shop = Shop(world, None, "--link-timeout", "2s")
    link = world.link(shop.gateway)
    shop.connect("--link-timeout", "2s", link=link)

    link.is_up = False
    link.mute(*directions)

    shop.gateway.wait_for_service("shop", "offline")
    shop.agent.wait_for_log("the link to the gateway ended")
    call = shop.store(b"meanwhile")
    link.mend()
    assert shop.response(call).body == b"meanwhile"
    assert shop.call("GET").status == 200


def test_heartbeats_keep_an_idle_link_up(world):
    shop = Shop(world, None, "--link-timeout", "2s").connect("--link-timeout", "2s")

    # Nothing may happen for two timeouts, so there is no condition to wait on.
    time.sleep(4)

    assert shop.agent.log.count(" connected gateway=") == 1
    assert shop.call("GET").status == 200


def test_an_agent_that_starts_before_its_gateway_connects_and_drains_the_backlog(world):
    shop = Shop(world)
    call, token = shop.store(b"waiting"), shop.gateway.token("listen:shop")
    shop.gateway.stop()
    shop.connect(token=token, wait=False).agent.wait_for_log("trying again")

    shop.gateway.start()

    assert shop.response(call).body == b"waiting"


def test_an_agent_that_was_away_longer_than_every_timer_drains_the_backlog(world):
    shop = Shop(world, None, "--link-grace", "1s", lease="100ms", patience="100ms")
    link = world.link(shop.gateway)
    shop.connect(link=link)
    link.cut()
    shop.gateway.wait_for_service("shop", "offline")
    calls = [shop.store(b"%d" % number) for number in range(20)]
    assert shop.ask(f"{calls[0]}?wait=2s").json.items() >= {"state": "queued", "attempts": 0}.items()

    link.mend()

    assert [shop.outcome(call)["state"] for call in calls] == ["done"] * 20
    assert shop.origin.bodies == [b"%d" % number for number in range(20)]


def test_a_live_call_whose_link_drops_has_an_unknown_outcome_and_is_not_replayed(world):
    shop = Shop(world, gate := Gate(b"pay"))
    link = world.link(shop.gateway)
    shop.connect(link=link)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(shop.call, body=b"pay")
        shop.wait_for_requests(1)
        link.cut()
    gate.open()
    link.mend()

    response = call.result()
    assert (response.status, response.code, response.json["outcome"]) == (502, "outcome-unknown", "unknown")
    assert shop.outcome(shop.store(b"next", headers=ASYNC))["state"] == "done"
    assert shop.origin.bodies == [b"pay", b"next"]


def test_a_live_call_that_the_origin_drops_is_not_replayed(world):
    def hang_up(request):
        if request.body == b"pay":
            raise OSError
        return 200, b""

    shop = Shop(world, hang_up).connect()
    # A connection that is reused is the one that HTTP clients like to retry on.
    assert shop.call(body=b"warm").status == 200

    assert shop.call(body=b"pay").code == "outcome-unknown"
    assert shop.origin.bodies == [b"warm", b"pay"] and shop.holds_nothing()


@pytest.mark.parametrize("then", ["nothing else", "the agent restarts", "the gateway is killed", "the grace ends"])
def test_a_stored_call_whose_link_drops_gets_the_journalled_response(world, then):
    shop = Shop(world, gate := Gate(b"pay"), "--link-grace", "1s" if then == "the grace ends" else "2m")
    link = world.link(shop.gateway)
    call = shop.connect(link=link).store(b"pay", headers=ASYNC)
    shop.wait_for_requests(1)

    link.cut()
    gate.open()
    if then == "the agent restarts":
        shop.agent.stop()
        shop.agent.start()
    elif then == "the gateway is killed":
        shop.gateway.kill()
        shop.gateway.start()
    elif then == "the grace ends":
        wait_for(lambda: shop.receipt(call)["state"] == "queued", "the lease to run out")
    link.mend()

    assert shop.response(call).body == b"pay"
    assert shop.origin.bodies == [b"pay"]


def test_a_stored_call_that_outlasts_its_link_is_not_started_again(world):
    shop = Shop(world, gate := Gate(b"long"))
    link = world.link(shop.gateway)
    call = shop.connect(link=link).store(b"long", headers=ASYNC)
    shop.wait_for_requests(1)

    link.cut()
    link.mend()
    shop.agent.wait_until_connected(times=2)
    shop.outcome(shop.store(b"other", headers=ASYNC | {"Postern-Key": "other"}))
    gate.open()

    assert shop.response(call).body == b"long"
    assert shop.origin.bodies == [b"long", b"other"]


def test_a_call_in_progress_when_its_agent_is_killed_runs_again_with_the_same_id(world):
    shop = Shop(world, gate := Gate(b"pay")).connect()
    call = shop.store(b"pay", headers=ASYNC)
    shop.wait_for_requests(1)

    shop.agent.kill()
    gate.open()
    shop.agent.start()

    assert shop.response(call).body == b"pay"
    assert [request.headers["Postern-Call-Id"] for request in shop.origin.requests] == [call, call]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_restarting_the_gateway_in_the_middle_of_a_drain_repeats_nothing(world, ending):
    gates = {number: Gate(b"%d" % number) for number in (30, 60, 90)}
    shop = Shop(world, lambda request: gates.get(int(request.body), answers(200))(request), "--drain-timeout", "200ms")
    bodies = [b"%d" % number for number in range(120)]
    calls = [shop.store(body) for body in bodies]
    shop.connect()

    for number, gate in gates.items():
        shop.wait_for_requests(number + 1)
        getattr(shop.gateway, ending)()
        gate.open()
        shop.gateway.start()

    assert [shop.response(call).body for call in calls] == bodies
    assert shop.origin.bodies == bodies


def test_revoking_a_sites_token_closes_its_tunnel_keeps_its_backlog_and_spares_other_sites(world):
    shop = Shop(world)
    gateway, token_file = shop.gateway, world.folder / "site.token"
    leaked, depot = gateway.api("PUT", "sites/shop"), gateway.api("PUT", "sites/depot")
    neighbour = world.agent(gateway, "--expose", f"depot={world.origin().url}", token=depot["token"])
    token_file.write_text(leaked["token"])
    shop.origin.stop()
    shop.connect(token=leaked["token"]).agent.stop()
    at = shop.agent.command.index("--token")
    shop.agent.command[at : at + 2] = ["--token-file", str(token_file)]
    shop.agent.start().wait_until_connected()
    call = shop.store(b"kept")

    gateway.cli("token", "revoke", leaked["token_id"])

    gateway.wait_for_service("shop", "offline")
    shop.agent.wait_for_log("refused this agent.*revoked")
    shop.origin.start()
    assert shop.receipt(call)["state"] in ("queued", "running")
    assert gateway.request("GET", "/r/depot/", token=gateway.token("call:depot")).status == 200
    assert neighbour.log.count(" connected gateway=") == 1

    token_file.write_text(gateway.api("PUT", "sites/shop")["token"])
    assert shop.response(call).body == b"kept"
    assert shop.origin.bodies == [b"kept"]
