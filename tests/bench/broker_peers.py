"""Postern beside Redis, taking turns: Streams synced before every reply, and pub/sub."""

import socket
import time
from contextlib import ExitStack

from broker_load import BODIES, Postern, Redis, command, connect
from broker_report import Run, cpu_clock, show, timed

CLIENTS = 64
LISTENERS = 100


def start_redis(world):
    port = world.port()
    durable = ["--appendonly", "yes", "--appendfsync", "always"]
    # Snapshots and rewrites of the log would only slow it down.
    undisturbed = ["--save", "", "--auto-aof-rewrite-percentage", 0]
    server = world.program("redis-server", "--bind", "127.0.0.1", "--port", port, *durable, *undisturbed)
    server.wait_for_log("Ready to accept connections")
    return Redis(server, port)


def in_turns(sides, number):
    return sides if number % 2 else sides[::-1]


def compare(title, runs):
    """`runs` has Postern's and then Redis's. Each is represented by the run with its median rate."""
    print(f"  {title}")
    ours, theirs = medians = [sorted(side, key=lambda run: run.rate)[len(side) // 2] for side in runs]
    for name, median, side in zip(("Postern", "Redis"), medians, runs, strict=True):
        rates = [run.rate for run in side]
        show(f"  {name}", f"{median}; rounds {min(rates):,.0f} to {max(rates):,.0f}/s")
    ratios = f"rate {ours.rate / theirs.rate:.2f}, p99 {ours.p99 / theirs.p99:.2f}"
    show("  Postern / Redis", f"{ratios}, server CPU {ours.server_cpu / theirs.server_cpu:.2f}")


def streams(world, options):
    postern, redis = sides = Postern(world.gateway()), start_redis(world)
    for batch, count in [(options.batch, options.batched), (1, options.singles)]:
        sends, receives = ({side: [] for side in sides} for _ in range(2))
        for number in range(options.rounds):
            name = f"batch-{batch}-round-{number}"
            for side in in_turns(sides, number):
                side.create(name)
                sends[side].append(timed(side, count, side.senders(name, count, batch, CLIENTS)))
            assert postern.counts(name)["ready"] == redis.length(name) == count
            for side in in_turns(sides, number):
                receives[side].append(timed(side, count, side.receivers(name, count, batch, CLIENTS)))
            assert not any(postern.counts(name).values()) and redis.pending(name) == 0
            redis.ask("DEL", name)
        how = "singly" if batch == 1 else f"in batches of {batch}"
        compare(f"send {count:,} {how}, {CLIENTS} senders", sends.values())
        compare(f"receive and ack {count:,} {how}, {CLIENTS} receivers", receives.values())


def expect_bytes(connection, expected):
    data = connection.recv(len(expected), socket.MSG_WAITALL)
    assert data == expected, f"got {len(data)} bytes of {len(expected)}, ending {data[-200:]}"


def broadcast_once(server, port, password, bursts, burst):
    """Publishes `burst` messages at a time, and waits until every listener has them."""
    publishes = b"".join(command("PUBLISH", "news", body) for body in BODIES[:burst])
    messages = b"".join(command("message", "news", body) for body in BODIES[:burst])
    with ExitStack() as exits:
        publisher, *listeners = (exits.enter_context(connect(port)) for _ in range(1 + LISTENERS))
        for connection in [publisher, *listeners] if password else []:
            connection.sendall(command("AUTH", password))
            expect_bytes(connection, b"+OK\r\n")
        for listener in listeners:
            listener.sendall(command("SUBSCRIBE", "news"))
            expect_bytes(listener, b"*3\r\n$9\r\nsubscribe\r\n$4\r\nnews\r\n:1\r\n")

        latencies, server_cpu, client_cpu = [], cpu_clock(server), time.process_time()
        for _ in range(bursts):
            began = time.perf_counter()
            publisher.sendall(publishes)
            for listener in listeners:
                expect_bytes(listener, messages)
            expect_bytes(publisher, b":%d\r\n" % LISTENERS * burst)
            latencies.append(time.perf_counter() - began)
        server_cpu, client_cpu = cpu_clock(server) - server_cpu, time.process_time() - client_cpu

        # So that the next round does not count listeners whose departure the server has yet to notice.
        for listener in listeners:
            listener.sendall(command("UNSUBSCRIBE", "news"))
            expect_bytes(listener, b"*3\r\n$11\r\nunsubscribe\r\n$4\r\nnews\r\n:0\r\n")
    return Run(bursts * burst * LISTENERS, sum(latencies), latencies, server_cpu, client_cpu)


def broadcast(world, options):
    gateway, redis = world.gateway("--redis-listen", "127.0.0.1:0"), start_redis(world)
    door = (gateway, gateway.logged_port("serving Redis pub/sub"), gateway.token("send:*", "receive:*"))
    sides = [door, (redis.server, redis.port, None)]
    for burst, bursts in [(1, options.broadcasts), (32, max(2, options.broadcasts // 8))]:
        runs = {side: [] for side in sides}
        for number in range(options.rounds):
            for side in in_turns(sides, number):
                runs[side].append(broadcast_once(*side, bursts, burst))
        compare(f"broadcast to {LISTENERS}, {burst} at a time, counting deliveries", runs.values())
