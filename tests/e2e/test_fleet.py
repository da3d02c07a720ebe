"""Several agents behind one service, stopping without losing calls, and seeing who is connected."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from harness import wait_for
from wire import Gate, publish


@pytest.fixture
def hold(world):
    """Starts a call that waits at one of the gates. Returns its future and that gate."""
    pool = ThreadPoolExecutor()
    world.exits.callback(pool.shutdown, wait=False)

    def start(gateway, *gates):
        call = pool.submit(gateway.request, "POST", "/r/app/hold")
        return call, wait_for(lambda: next((gate for gate in gates if gate.holding.is_set()), None), "the call")

    return start


def answers(gateway, count=10):
    return {gateway.request("POST", "/r/app/", b"body").body for _ in range(count)}


def agents(gateway):
    return gateway.api("GET", "agents")["agents"]


def test_calls_go_to_the_least_busy_agent(world, gateway, hold):
    gates = [Gate(b"a"), Gate(b"b")]
    for gate in gates:
        publish(world, gateway, world.origin(gate).url)
    assert answers(gateway, 40) == {b"a", b"b"}
    call, busy = hold(gateway, *gates)
    assert answers(gateway) == {b"a", b"b"} - {busy.name}
    busy.opened.set()
    assert call.result().body == busy.name


def test_calls_move_to_another_agent_when_one_dies(world, gateway, hold):
    doomed = Gate(b"a")
    agent = publish(world, gateway, world.origin(doomed).url)
    call, _ = hold(gateway, doomed)
    spare = world.origin(Gate(b"b"))
    publish(world, gateway, spare.url)
    agent.kill()
    assert (call.result().status, call.result().code) == (502, "outcome-unknown")
    assert answers(gateway) == {b"b"}
    assert "/hold" not in [request.target for request in spare.requests]


def test_calls_avoid_an_origin_while_it_is_down(world, gateway):
    flaky, steady = world.origin(Gate(b"a")), world.origin(Gate(b"b"))
    for origin in [flaky, steady]:
        publish(world, gateway, origin.url)
    flaky.stop()
    assert answers(gateway, 30) == {b"b"}
    assert steady.bodies == [b"body"] * 30
    flaky.start()
    wait_for(lambda: b"a" in answers(gateway), "the origin to be used again")


def test_a_restarted_agent_serves_at_once_beside_its_frozen_socket(world):
    # With this timeout the dead tunnel outlasts the test.
    gateway = world.gateway("--link-timeout", "10m")
    link = world.link(gateway)
    agent = publish(world, gateway, world.origin(Gate()).url, link)
    link.mute()
    agent.kill()
    agent.start().wait_until_connected()
    assert answers(gateway, 30) == {b"done"}


def test_two_copies_of_one_identity_both_serve(world, gateway):
    first = publish(world, gateway, world.origin(Gate(b"a")).url)
    second = world.agent(gateway, "--expose", f"app={world.origin(Gate(b'b')).url}", token=first.token)
    wait_for(lambda: answers(gateway) == {b"a", b"b"}, "both to serve")
    assert [agent.log.count(" connected gateway=") for agent in [first, second]] == [1, 1]
    assert [(agent["connected"], agent["last_left"]) for agent in agents(gateway)] == [(True, None)] * 2


def test_a_stopping_agent_finishes_its_calls_and_takes_no_more(world, gateway, hold):
    gate = Gate()
    agent = publish(world, gateway, world.origin(gate).url)
    call, _ = hold(gateway, gate)
    agent.signal(signal.SIGTERM)
    gateway.wait_for_service("app", "offline")
    assert gateway.request("GET", "/r/app/").code == "service-offline"
    gate.opened.set()
    assert (call.result().body, agent.process.wait(30)) == (b"done", 0)


def test_replacing_agents_one_by_one_fails_no_call(world, gateway):
    origin, is_over = world.origin(Gate()), False
    pair = [publish(world, gateway, origin.url) for _ in range(2)]

    def keep_calling():
        seen = answers(gateway, 1)
        while not is_over:
            seen |= answers(gateway, 1)
        return seen

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            for agent in pair * 2:
                agent.stop()
                agent.start().wait_until_connected()
        finally:
            is_over = True
    assert [caller.result() for caller in callers] == [{b"done"}] * 3


def test_a_stopping_gateway_finishes_its_calls_and_its_agents_return(world, gateway, hold):
    gate = Gate()
    agent = publish(world, gateway, world.origin(gate).url)
    call, _ = hold(gateway, gate)
    gateway.signal(signal.SIGTERM)
    agent.wait_for_log("it is stopping")
    gate.opened.set()
    assert (call.result().body, gateway.process.wait(30)) == (b"done", 0)
    gateway.start().wait_for_service("app")
    assert answers(gateway) == {b"done"}


@pytest.mark.parametrize("which", ["agent", "gateway"])
def test_a_drain_gives_up_after_its_timeout(world, hold, which):
    gateway, gate = world.gateway("--drain-timeout", "300ms"), Gate()
    gateway.api("PUT", "services/app", {"public": True})
    agent = world.agent(gateway, "--expose", f"app={world.origin(gate).url}", "--drain-timeout", "300ms")
    call, _ = hold(gateway, gate)
    program = agent if which == "agent" else gateway
    program.signal(signal.SIGTERM)
    program.process.wait(20)
    assert isinstance(call.exception(), ConnectionError) or call.result().code == "outcome-unknown"


def test_status_tells_a_dead_origin_from_a_missing_agent_and_shows_the_backlogs_age(world, gateway):
    origin = world.origin(started=False)
    agent = publish(world, gateway, origin.url, offline="queue")
    gateway.wait_for_service("app", "origin-down")
    assert gateway.request("POST", "/r/app/", b"order").status == 202
    service = wait_for(lambda: (found := gateway.api("GET", "services/app"))["oldest_age"] and found, "an age")
    assert service["agents"] == 1 and str(origin.port) in service["origin_error"]
    assert "the tunnel is up and the origin is down" in gateway.cli("status").stdout

    agent.stop()
    gateway.wait_for_service("app", "offline")
    assert "the tunnel is up" not in gateway.cli("status").stdout
    origin.start()
    agent.start()
    wait_for(lambda: gateway.api("GET", "services/app")["oldest_age"] is None, "the backlog to drain")
    assert origin.bodies == [b"order"]


def test_the_list_of_agents_says_who_is_connected_and_why_each_left(world):
    gateway = world.gateway("--link-timeout", "3s")
    agent = publish(world, gateway, world.origin().url)
    here = wait_for(lambda: next((found for found in agents(gateway) if found["round_trip_ms"]), None), "a round trip")
    assert (here["subject"], here["connected"], here["services"]) == (agent.folder.name, True, ["app"])
    assert here["version"] == gateway.api("GET", "status")["version"]

    def departure():
        return wait_for(lambda: next((found for found in agents(gateway) if not found["connected"]), None))

    agent.stop()
    away = departure()
    assert "the agent stopped" in away["last_left"]["reason"]
    assert datetime.fromisoformat(away["since"]) >= datetime.fromisoformat(here["since"])
    agent.start().wait_until_connected()
    assert [(found["connected"], found["last_left"]) for found in agents(gateway)] == [(True, away["last_left"])]

    agent.signal(signal.SIGSTOP)
    silent = departure()
    assert "nothing heard" in silent["last_left"]["reason"]
    gateway.stop()
    assert agents(gateway.start()) == [silent]
    assert gateway.request("GET", "/v1/agents", token=agent.token).status == 403


def test_events_are_kept_across_a_restart(world, gateway):
    origin = world.origin(started=False)
    agent = publish(world, gateway, origin.url)
    gateway.wait_for_service("app", "origin-down")
    origin.start()
    gateway.wait_for_service("app")
    agent.stop()
    gateway.stop()
    gateway.start()

    def kinds(query):
        return [event["kind"] for event in gateway.api("GET", f"events?{query}")["events"]]

    assert kinds(f"about={agent.folder.name}") == ["agent-left", "agent-connected", "token-created"]
    assert kinds("about=app")[:2] == ["origin-up", "origin-down"]
    assert kinds("about=app&max=1") == ["origin-up"]
    assert "origin-down" in gateway.cli("events", "app").stdout
