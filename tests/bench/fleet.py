"""Many agents on one gateway, each with a token and a service of its own, over TLS."""

import asyncio
import json
import ssl
import time
from collections import Counter
from contextlib import closing
from datetime import datetime

from caller import Caller, Target, call_many
from harness import wait_for
from measure import KIB, MIB, cpu_seconds, descriptors, percentile, print_table, rss
from simulated_agent import SimulatedAgent

AT_ONCE = 100


def make_sites(gateway, count):
    """A name and a token for each."""

    def make(caller, number):
        name = f"site-{number}"
        body = json.dumps({"subject": name, "allow": [f"listen:{name}"]})
        answer = caller.call("POST", "/tokens", body, {"Content-Type": "application/json"}, statuses=(201,))
        return name, json.loads(answer)["token"]

    return call_many(Target("127.0.0.1", gateway.admin_port, "/v1", gateway.admin_token), count, make)


def connected(gateway):
    return [agent for agent in gateway.api("GET", "agents")["agents"] if agent["connected"]]


async def connect_all(gateway, sites):
    """Yields each agent once it is in."""
    context = ssl.create_default_context(cafile=gateway.ca)
    for at in range(0, len(sites), AT_ONCE):
        batch = (SimulatedAgent().connect(gateway.port, context, *site) for site in sites[at : at + AT_ONCE])
        for agent in await asyncio.wait_for(asyncio.gather(*batch), 60):
            yield agent


def idle_agents(world, options):
    gateway, count = world.gateway(tls=True), options.idle_agents
    pid = gateway.process.pid
    # Taken before the tokens are made, so that all that a site costs is counted.
    before = rss(pid)
    sites = make_sites(gateway, count)

    async def hold():
        start, agents = time.monotonic(), {}
        async for agent in connect_all(gateway, sites):
            agents[agent] = asyncio.create_task(agent.stay())
        took, cpu, window = time.monotonic() - start, cpu_seconds(pid), options.seconds * 3
        for ended in (await asyncio.wait(agents.values(), timeout=window))[0]:
            ended.result()
        after, busy = rss(pid), (cpu_seconds(pid) - cpu) / window
        assert len(await asyncio.to_thread(connected, gateway)) == count
        for agent, task in agents.items():
            task.cancel()
            agent.drop()
        return [count, took, before / MIB, after / MIB, (after - before) / count / KIB, f"{busy:.1%}"]

    header = ["agents", "to connect, s", "gateway before, MiB", "with them, MiB", "each, KiB", "of a core, idle"]
    print_table("Idle agents (simulated)", header, [asyncio.run(hold())])


def churn(world, options):
    gateway = world.gateway(tls=True)
    pid, sites = gateway.process.pid, make_sites(gateway, AT_ONCE)

    async def come_and_drop(count):
        async for agent in connect_all(gateway, [sites[number % AT_ONCE] for number in range(count)]):
            agent.drop()

    def reading(drops):
        wait_for(lambda: not connected(gateway), "the gateway to notice the drops")
        # The connection that asked is still closing.
        time.sleep(0.2)
        return [drops, descriptors(pid), rss(pid) / MIB]

    rows, step = [reading(0)], options.drops // 5
    for done in range(1, 6):
        asyncio.run(come_and_drop(step))
        rows.append(reading(done * step))
    title = f"The gateway, as {AT_ONCE} agents (simulated) connect and drop without a goodbye"
    print_table(title, ["drops", "descriptors", "resident, MiB"], rows)


def restart(world, options):
    gateway, origin, count = world.gateway(tls=True), world.origin(), options.real_agents
    sites, token = make_sites(gateway, count), gateway.token("call:*")
    for at in range(0, count, 20):
        batch = [
            world.agent(gateway, "--expose", f"{name}={origin.port}", token=own, wait=False)
            for name, own in sites[at : at + 20]
        ]
        for agent in batch:
            agent.wait_until_connected()
    assert len(connected(gateway)) == count

    gateway.stop()
    time.sleep(options.outage)
    start = time.time()
    gateway.start()
    ready = time.time() - start
    called, statuses = [name.encode() for name, _ in sites[:200]], Counter()
    with closing(Caller(Target("127.0.0.1", gateway.port, "/r", token, gateway.ca))) as caller:
        for name in called:
            response = caller.open("POST", f"/{name.decode()}/", name, statuses=(200, 202))
            response.read()
            statuses[response.status] += 1
    while len(agents := connected(gateway)) < count:
        assert time.time() - start < 120, f"only {len(agents)} of {count} agents came back"
        time.sleep(1)
    wait_for(lambda: len(origin.requests) >= len(called), "the stored calls to arrive")
    assert sorted(origin.bodies) == sorted(called), "a call was lost or repeated"

    back = [datetime.fromisoformat(agent["since"]).timestamp() - start for agent in agents]
    row = [count, ready, *(percentile(back, share) for share in [0.1, 0.5, 0.9, 1])]
    header = ["agents", "listening, s", "10% back, s", "50%", "90%", "all", "most in one second"]
    title = f"A restart after {options.outage:g} s away, under real postern-agent processes"
    print_table(title, header, [[*row, max(Counter(map(int, back)).values())]])
    print(f"\nOf {len(called)} calls made meanwhile, {statuses[202]} were stored. Each reached its origin once.")
