"""Redis pub/sub across sites, with the clients that programs already use."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from harness import ROOT, Link, wait_for
from sites import Events, Push, RedisError, Resp, Site

import redis

BINARY = b"\x00\xff\r\n$-1\r\n"
NODE = {"NODE_PATH": str(ROOT / "target" / "node" / "node_modules")}
IOREDIS = """
const Redis = require("ioredis");
const client = new Redis(Number(process.argv[1]), "127.0.0.1", { connectionName: "web", db: 2 });
client.on("error", (error) => { console.error(error); process.exit(1); });
"""
IOREDIS_LISTEN = """
client.on("pmessage", (pattern, channel, body) => console.log(body));
client.psubscribe("cache:*").then(() => console.log("subscribed"));
"""
IOREDIS_PUBLISH = """
client.publish("cache:User:1", "from ioredis").then(() => client.quit());
"""


@pytest.fixture
def gateway(world):
    gateway = world.gateway("--redis-listen", 0)
    gateway.redis_port = gateway.logged_port("serving Redis pub/sub")
    return gateway


@pytest.fixture
def paris(world, gateway):
    return Site(world, gateway)


@pytest.fixture
def lima(world, gateway):
    return Site(world, gateway)


@pytest.fixture
def connect(world):
    def connect(door, password=None):
        connection = world.keep(Resp(door.redis_port))
        assert password is None or connection.call("AUTH", password) == "OK"
        return connection

    return connect


def message(channel, body):
    return [b"message", channel.encode(), body.encode()]


def error_code(reply):
    assert isinstance(reply, RedisError), reply
    return reply.split()[0]


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_cli_redis_py_and_ioredis_hear_each_other_across_sites(world, paris, lima, protocol):
    cli = ["redis-cli", f"-{protocol}", "-h", "127.0.0.1", "-p"]
    listeners = [
        world.program(*cli, lima.redis_port, "subscribe", "cache:User:1"),
        world.program("node", "-e", IOREDIS + IOREDIS_LISTEN, lima.redis_port, env=NODE),
    ]
    pubsub = world.keep(redis.Redis("127.0.0.1", lima.redis_port, protocol=protocol).pubsub())
    pubsub.subscribe("cache:User:1")
    assert pubsub.get_message(timeout=30)["type"] == "subscribe"
    for listener in listeners:
        listener.wait_for_log("subscribe")

    port = str(paris.redis_port)
    subprocess.run([*cli, port, "publish", "cache:User:1", "from redis-cli"], check=True, timeout=30)
    subprocess.run(["node", "-e", IOREDIS + IOREDIS_PUBLISH, port], env=os.environ | NODE, check=True, timeout=30)
    world.keep(redis.Redis("127.0.0.1", paris.redis_port, protocol=protocol)).publish("cache:User:1", "from redis-py")

    expected = ["from redis-cli", "from ioredis", "from redis-py"]
    assert [pubsub.get_message(timeout=30)["data"].decode() for _ in expected] == expected
    for listener in listeners:
        listener.wait_for_log("from redis-py")
        assert re.findall(r"from [\w-]+", listener.log) == expected


def test_a_pipeline_arrives_in_order_once_and_byte_for_byte_at_both_sites(world, paris, lima, connect):
    listeners = [connect(site).subscribe("cache") for site in (paris, lima)]
    bodies = [b"%d%b" % (n, BINARY) for n in range(2000)] + [b"", b"x" * (1 << 20)]
    pipeline = world.keep(redis.Redis("127.0.0.1", paris.redis_port)).pipeline()
    for body in bodies:
        pipeline.publish("cache", body)
    assert len(pipeline.execute()) == len(bodies)
    for listener in listeners:
        assert [listener.read()[2] for _ in bodies] == bodies
    connect(lima).call("PUBLISH", "cache", "the end")
    assert [listener.read() for listener in listeners] == [message("cache", "the end")] * 2


def test_the_gateways_door_takes_a_token_and_keeps_to_its_rights(world, gateway, paris, connect):
    token = gateway.token("send:cache:*", "receive:cache:*")
    client = connect(gateway)
    for command in [["PING"], ["HELLO", "3"], ["PUBLISH", "cache:a", "x"], ["SUBSCRIBE", "cache:a"]]:
        assert error_code(client.call(*command)) == "NOAUTH"
    assert error_code(client.call("AUTH", "guess")) == "WRONGPASS"
    assert client.call("AUTH", "default", token) == "OK"
    for command in [["PUBLISH", "payroll", "x"], ["SUBSCRIBE", "payroll"], ["PSUBSCRIBE", "cach?:*"]]:
        assert error_code(client.call(*command)) == "NOPERM"

    client.subscribe("cache:up")
    connect(paris).call("PUBLISH", "cache:up", "from the site")
    assert client.read() == message("cache:up", "from the site")
    at_site = connect(paris).subscribe("cache:down")
    central = world.keep(redis.Redis.from_url(f"redis://:{token}@127.0.0.1:{gateway.redis_port}"))
    assert central.publish("cache:down", "from the gateway") == 1
    assert at_site.read() == message("cache:down", "from the gateway")


def test_revoking_a_token_ends_its_subscriptions(gateway, connect):
    created = gateway.api("POST", "tokens", {"subject": "web", "allow": ["receive:cache"]})
    listener = connect(gateway, created["token"]).subscribe("cache")
    gateway.api("DELETE", f"tokens/{created['id']}")
    assert [error_code(reply) for reply in listener.read_to_end()] == ["ERR"]


def test_an_agents_door_needs_its_secret_and_keeps_to_its_rights(world, gateway, connect):
    site = Site(world, gateway, token=gateway.token("send:cache"), secret="open-sesame")
    client = connect(site)
    assert error_code(client.call("PUBLISH", "cache", "x")) == "NOAUTH"
    assert error_code(client.call("AUTH", "open")) == "WRONGPASS"
    assert client.call("HELLO", "3", "AUTH", "default", "open-sesame")[b"proto"] == 3
    assert client.call("PUBLISH", "cache", "x") == 0
    assert error_code(client.call("PUBLISH", "payroll", "x")) == "NOPERM"
    assert error_code(client.call("SUBSCRIBE", "cache")) == "NOPERM"


def test_redis_clients_and_http_clients_share_channels(world, gateway, paris, lima, connect):
    streams = [
        world.keep(Events(gateway.port, "cache:*", gateway.token("receive:*"))),
        world.keep(Events(lima.port, "cache:User:1")),
    ]
    connect(paris).call("PUBLISH", "cache:user:1", "lower case")
    connect(paris).call("PUBLISH", "cache:User:1", "stale")
    assert streams[0].read() == {"id": "cache:user:1", "data": "lower case"}
    assert [stream.read() for stream in streams] == [{"id": "cache:User:1", "data": "stale"}] * 2

    listener = connect(paris).subscribe("news")
    assert lima.request("POST", "/v1/channels/news", "by HTTP").json == {"receivers": 1}
    assert listener.read() == message("news", "by HTTP")


class MeteredLink(Link):
    """Counts the bytes that come down from the gateway."""

    bytes_down = 0

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source in self.directions["down"]:
                    self.bytes_down += len(data)
                sink.sendall(data)


def test_a_message_crosses_a_tunnel_once_and_only_toward_listeners(world, gateway, connect):
    sender, keen, deaf = sites = [Site(world, gateway, link=world.keep(MeteredLink(gateway.port))) for _ in range(3)]
    listeners = [connect(keen).subscribe("big"), connect(keen).subscribe("big"), connect(sender).subscribe("big")]
    listeners.append(connect(keen).subscribe("b[aeiou]?", "psubscribe"))
    ends = [connect(site).subscribe("end") for site in sites]
    former = connect(deaf).subscribe("big")
    former.call("UNSUBSCRIBE")
    central = connect(gateway, gateway.token("receive:*"))
    wait_for(lambda: central.call("PUBSUB", "NUMSUB", "big") == [b"big", 2], "the site to lose interest")

    body = os.urandom(500_000)
    publisher = connect(sender)
    publisher.call("PUBLISH", "big", body)
    assert all(listener.read()[-1] == body for listener in listeners)
    gateway.api("POST", "channels/end", "end")
    assert [end.read() for end in ends] == [message("end", "end")] * 3
    assert [site.link.bytes_down // len(body) for site in sites] == [0, 1, 0]


@pytest.mark.parametrize("was_ever_online", [True, False])
def test_listeners_at_the_same_site_hear_while_it_is_offline(world, gateway, connect, was_ever_online):
    site = Site(world, gateway, online=was_ever_online)
    listener = connect(site).subscribe("cache")
    site.cut()
    assert connect(site).call("PUBLISH", "cache", "stale") == 1
    assert listener.read() == message("cache", "stale")


def test_a_site_that_was_away_catches_up_by_subscription_and_its_listeners_are_told(world, gateway, connect):
    gateway.api("PUT", "topics/invalidations")
    gateway.api("PUT", "topics/invalidations/subscriptions/lima")
    handler = world.origin()
    lima = Site(world, gateway, "--trigger", f"invalidations-lima={handler.url}")
    listener, stream = connect(lima).subscribe("cache"), world.keep(Events(lima.port, "cache"))
    lima.cut()
    for key in ["user:1", "user:2"]:
        gateway.api("POST", "topics/invalidations/messages", key)
        gateway.api("POST", "channels/cache", key)
    lima.mend()

    wait_for(lambda: len(handler.bodies) >= 2, "the subscription to catch up")
    assert handler.bodies == [b"user:1", b"user:2"]
    assert listener.read_to_end() == []
    with pytest.raises(EOFError):
        stream.read()
    listener = connect(lima).subscribe("cache")
    gateway.api("POST", "channels/cache", "user:3")
    assert listener.read() == message("cache", "user:3")


def test_listeners_elsewhere_are_told_of_what_an_offline_site_published(world, gateway, paris, lima, connect):
    listener, unaffected = connect(lima).subscribe("cache"), connect(lima).subscribe("news")
    stream = world.keep(Events(gateway.port, "cache", gateway.token("receive:*")))
    paris.cut()
    connect(paris).call("PUBLISH", "cache", "stale")
    paris.mend()
    assert listener.read_to_end() == []
    assert stream.read()["event"] == "missed"
    connect(paris).call("PUBLISH", "news", "back")
    assert unaffected.read() == message("news", "back")


def test_ioredis_subscribes_again_by_itself_after_an_outage(world, gateway, lima):
    listener = world.program("node", "-e", IOREDIS + IOREDIS_LISTEN, lima.redis_port, env=NODE)
    listener.wait_for_log("subscribed")
    lima.cut()
    lima.mend()

    def has_heard():
        gateway.api("POST", "channels/cache:1", "after the outage")
        return "after the outage" in listener.log

    wait_for(has_heard, "ioredis to hear again")


def test_resp2_restricts_a_subscribed_connection(paris, connect):
    client = connect(paris)
    assert client.call("UNSUBSCRIBE") == [b"unsubscribe", None, 0]
    assert client.call("SUBSCRIBE", "a") == [b"subscribe", b"a", 1]
    assert client.call("psubscribe", "*") == [b"psubscribe", b"*", 2]
    assert client.call("PING") == [b"pong", b""]
    assert error_code(client.call("PUBLISH", "a", "x")) == "ERR"
    assert connect(paris).call("PUBLISH", "a", "x") == 2
    heard = [client.read(), client.read()]
    assert heard == [message("a", "x"), [b"pmessage", b"*", b"a", b"x"]]
    assert not isinstance(heard[0], Push)
    assert [client.call("RESET"), client.call("PING"), client.call("QUIT")] == ["RESET", "PONG", "OK"]
    assert client.read_to_end() == []


def test_resp3_pushes_and_lets_a_subscribed_connection_do_anything(paris, connect):
    client = connect(paris)
    assert error_code(client.call("HELLO", "4")) == "NOPROTO"
    hello = client.call("HELLO", "3")
    assert (hello[b"server"], hello[b"proto"], hello[b"role"], len(hello)) == (b"redis", 3, b"master", 7)
    confirmation = client.call("SUBSCRIBE", "a")
    assert client.call("PING") == "PONG"
    assert client.call("PUBSUB", "NUMSUB", "a", "b") == [b"a", 1, b"b", 0]
    assert client.call("PUBLISH", "a", "x") == 1
    pushes = [confirmation, client.read(), client.call("UNSUBSCRIBE")]
    assert pushes == [[b"subscribe", b"a", 1], message("a", "x"), [b"unsubscribe", b"a", 0]]
    assert all(isinstance(push, Push) for push in pushes)


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_connection_sequence_of_stackexchange_redis_is_answered(gateway, paris, connect, protocol):
    # Taken from that library's source; the library itself is not run.
    token = gateway.token("send:cache", "receive:cache")
    nothing = {} if protocol == 3 else []
    steps = [
        (["AUTH", token], "OK"),
        *([(["HELLO", "3"], dict)] if protocol == 3 else []),
        (["CLIENT", "SETNAME", "WEB-1(SE.Redis-v3.0)"], "OK"),
        (["CLIENT", "SETINFO", "lib-name", "SE.Redis"], "OK"),
        (["CLIENT", "SETINFO", "lib-ver", "3.0"], "OK"),
        (["CLIENT", "ID"], int),
        *((["CONFIG", "GET", name], nothing) for name in ["timeout", "replica-read-only", "databases"]),
        (["SENTINEL", "MASTERS"], RedisError),
        (["INFO", "replication"], bytes),
        (["INFO", "server"], bytes),
        (["CLUSTER", "NODES"], RedisError),
        (["GET", "__Booksleeve_TieBreak"], None),
        (["ECHO", BINARY], BINARY),
        (["PING"], "PONG"),
    ]
    client = connect(gateway)
    client.send(*(command for command, _ in steps))
    for command, expected in steps:
        reply = client.read()
        assert isinstance(reply, expected) if isinstance(expected, type) else reply == expected, (command, reply)
        if command[0] == "INFO":
            assert (b"role:master\r\n" if command[1] == "replication" else b"redis_mode:standalone\r\n") in reply

    subscriber = client if protocol == 3 else connect(gateway, token)
    subscriber.subscribe("__Booksleeve_MasterChanged").subscribe("cache")
    connect(paris).send(["PUBLISH", "__Booksleeve_MasterChanged", "not in its rights"], ["PUBLISH", "cache", "stale"])
    assert subscriber.read() == message("cache", "stale")


def test_an_unknown_command_gets_an_error_and_keeps_its_connection(paris, connect):
    client = connect(paris)
    assert client.call("SET", "key", "value").startswith("ERR unknown command 'SET'")
    for command in [["GET", "key"], ["PUBLISH", "a"], ["CLIENT", "MAINT_NOTIFICATIONS", "ON"], [BINARY], ["EXEC"]]:
        assert error_code(client.call(*command)) == "ERR"
    client.socket.sendall(b"PING\r\n")
    assert client.read() == "PONG"


def peak_memory(process):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.process.pid}/status").read_text())[1]) << 10


def test_oversized_and_malformed_commands_are_refused_in_bounded_memory(gateway, paris, connect):
    endless = [b"*3\r\n$7\r\nPUBLISH\r\n$1\r\na\r\n$500000000\r\n", b"*2000000000\r\n", b"PING ", b"*1\r\n$"]
    malformed = [b"*x\r\n", b"*1\r\n$-5\r\n", b"*1\r\n:1\r\n", b"*1\r\n$4\r\nPINGxx", b"*1\r\n$9999999\r\n"]
    token = gateway.token("send:*")
    for door, process, password in [(paris, paris.agent, None), (gateway, gateway, None), (gateway, gateway, token)]:
        before = peak_memory(process)
        for start in malformed:
            client = connect(door, password)
            client.socket.sendall(start)
            [reply] = client.read_to_end()
            assert reply.startswith("ERR Protocol error"), start
        for start in endless:
            client = connect(door, password)
            with pytest.raises(ConnectionError):
                for piece in [start, *[b"1" * (1 << 20)] * 200]:
                    client.socket.sendall(piece)
        assert peak_memory(process) - before < 32 << 20
        assert connect(door, token if door is gateway else None).call("PING") == "PONG"


def test_a_web_page_cannot_publish_by_posting_to_the_redis_port(paris, connect):
    listener, page = connect(paris).subscribe("cache"), connect(paris)
    page.socket.sendall(b"POST / HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\nPUBLISH cache forged\r\n")
    assert page.read_to_end() == []
    connect(paris).call("PUBLISH", "cache", "real")
    assert listener.read() == message("cache", "real")
