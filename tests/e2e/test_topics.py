"""Fan-out, filters, declared topics, and who may do what with a subscription."""

import json
import shlex

import pytest
from harness import BINARIES, wait_for
from queue_client import Queue, Topic, bodies, refused

CONFIG = """
[queues.orders]
max_attempts = 2
[topics.Prices.subscriptions.EU]
filter = "region = 'eu'"
lease = "5m"
[topics.Prices.subscriptions.all]
[topics.quiet]
"""


@pytest.fixture
def topic(gateway):
    return Topic(gateway).create()


def test_each_subscription_gets_what_is_published_after_it_was_made(topic):
    assert topic.send("unheard")["subscriptions"] == 0
    first = topic.subscribe("Store-1")
    assert topic.send("a")["subscriptions"] == 1
    second = topic.subscribe("store-2")
    assert topic.batch("b", "c")["subscriptions"] == 2
    assert [queue["name"] for queue in topic.call("GET")["subscriptions"]] == ["prices-store-1", "prices-store-2"]
    assert bodies(first.receive()) == ["a", "b", "c"]
    assert bodies(second.receive()) == ["b", "c"]


def test_a_shared_body_outlives_acks_deletions_and_a_kill(gateway, topic):
    acked, purged, deleted, kept = map(topic.subscribe, "abcd")
    topic.send("x" * 100_000)
    acked.settle("ack", acked.next())
    purged.call("DELETE", "/messages")
    topic.call("DELETE", "/subscriptions/c", status=204)
    gateway.kill()
    gateway.start()
    assert bodies(kept.receive()) == ["x" * 100_000]
    assert acked.counts == purged.counts == {}
    refused(deleted.request("GET"), 404)


def test_an_unknown_or_deleted_topic_is_a_404(topic):
    subscription = topic.subscribe("a")
    topic.call("DELETE", status=204)
    refused(topic.request("POST", "/messages", "x"), 404, "prices")
    refused(topic.request("PUT", "/subscriptions/a"), 404, "prices")
    refused(subscription.request("GET"), 404)


def test_filters_choose_by_typed_properties(topic):
    expected = {
        "region = 'eu' AND total > 100": "a",
        "region = 'us' OR total <= 20": "bc",
        "region <> 'eu'": "c",
        "NOT (region = 'eu')": "c",
        "region IN ('us', 'asia')": "c",
        "region NOT IN ('us')": "ab",
        "sku LIKE 'tea-_%'": "a",
        "sku NOT LIKE 'tea%'": "c",
        "region IS NULL": "d",
        "region IS NOT NULL": "abc",
        "EXISTS(rush)": "ab",
        "rush = TRUE": "a",
        "total >= 100.5": "ac",
        "total > 9": "abc",
        "note = 'it''s'": "b",
        "region = 'EU'": "",
    }
    queues = {text: topic.subscribe(f"s{n}", filter=text) for n, text in enumerate(expected)}
    topic.batch(
        {"body": "a", "properties": {"region": "eu", "total": 100.5, "sku": "tea-1", "rush": True}},
        {"body": "b", "properties": {"region": "eu", "total": 20, "sku": "tea-", "rush": False, "note": "it's"}},
    )
    topic.send("c", {"Postern-Property-Region": "us", "Postern-Property-Total": "1000", "Postern-Property-Sku": "jam"})
    assert topic.send("d")["subscriptions"] == 1
    assert {text: "".join(bodies(queue.browse())) for text, queue in queues.items()} == expected


def test_a_filter_matches_a_header_property_as_its_sender_spelled_it(topic):
    topic.subscribe("eu", filter="Region = 'eu'")
    assert topic.send("a", {"Postern-Property-Region": "eu"})["subscriptions"] == 1


def test_a_bad_filter_is_refused_with_its_position(topic):
    for text in ["region = = 'eu'", "region = 'eu", "a = 1 b = 2", "a = 1; DROP TABLE x", "region =", "(a = 1"]:
        response = topic.request("PUT", "/subscriptions/bad", {"filter": text})
        refused(response, 400, "filter")
        assert any(word in response.json["detail"].lower() for word in ["column", "position", "end"]), response.body
    for text in ["(" * 2000 + "a = 1" + ")" * 2000, "NOT " * 5000 + "a = 1", "a IN (SELECT 1)", "lower(a) = 'x'", 7]:
        refused(topic.request("PUT", "/subscriptions/bad", {"filter": text}), 400, "filter")
    assert topic.call("GET")["subscriptions"] == []


def test_text_in_double_quotes_is_refused_rather_than_read_as_a_property(topic):
    refused(topic.request("PUT", "/subscriptions/eu", {"filter": 'region = "eu"'}), 400, "quotes")


def test_a_filter_can_be_changed_and_removed(topic):
    queue = topic.subscribe("a", filter="n = 1")
    for change in [{"lease": "1m"}, {"filter": "n = 2"}, {"filter": None}]:
        topic.call("PUT", "/subscriptions/a", change)
        topic.batch(*({"body": str(n), "properties": {"n": n}} for n in [1, 2]))
    assert bodies(queue.browse()) == ["1", "2", "1", "2"]


def test_one_full_subscription_refuses_for_all_and_is_named(topic):
    roomy, small = topic.subscribe("roomy"), topic.subscribe("small", max_bytes=15_000, filter="skip IS NULL")
    big, key = "x" * 10_000, {"Idempotency-Key": "k"}
    topic.send(big)
    refused(topic.request("POST", "/messages", big, key), 429, "prices-small")
    refused(topic.request("POST", "/batch", {"messages": [{"body": "fits"}, {"body": big}]}), 429, "prices-small")
    assert roomy.counts == small.counts == {"ready": 1}
    assert topic.send(big, {"Postern-Property-Skip": "1"})["subscriptions"] == 1
    small.settle("ack", small.next())
    first = topic.send(big, key)
    assert topic.send(big, key) == first | {"duplicate": True}
    assert (roomy.counts, small.counts) == ({"ready": 3}, {"ready": 1})


def test_the_config_file_declares_and_removing_a_line_deletes_nothing(world):
    gateway = world.gateway(config=CONFIG)
    topic, eu = Topic(gateway), Queue(gateway, "prices-eu")
    assert (Queue(gateway).call("GET")["max_attempts"], eu.call("GET")["lease"]) == (2, "5m")
    assert Topic(gateway, "quiet").send("x")["subscriptions"] == 0
    for config, region in [(CONFIG, "eu"), (CONFIG.replace("'eu'", "'us'"), "us"), ("", "us")]:
        gateway.kill()
        (gateway.folder / "postern.toml").write_text(config)
        gateway.start()
        assert topic.send(region, {"Postern-Property-Region": region})["subscriptions"] == 2
        assert topic.send("neither")["subscriptions"] == 1
    assert bodies(eu.browse()) == ["eu", "us", "us"]


def test_a_subscription_is_filled_only_through_its_topic(topic):
    queue = topic.subscribe("a")
    refused(queue.request("POST", "/messages", "forged"), 403, "topic")
    refused(queue.request("POST", "/batch", {"messages": [{"body": "forged"}]}), 403, "topic")
    if queue.poison.request("POST", "/messages", "forged").status == 201:
        queue.request("POST", "/redrive", {})
    assert queue.browse() == []


def test_only_an_exact_receive_right_may_create_its_subscription(gateway, topic):
    exact = Topic(gateway, token=gateway.token("receive:prices-a"))
    for rights in ["receive:prices-*", "receive:*", "receive:prices", "send:prices"]:
        refused(Topic(gateway, token=gateway.token(rights)).request("PUT", "/subscriptions/a"), 403)
    refused(exact.request("PUT", "/subscriptions/b"), 403)
    refused(exact.request("PUT", "/subscriptions/a", {"max_bytes": 1}), 403)
    mine = exact.subscribe("a", filter="n IS NULL")
    exact.call("PUT", "/subscriptions/a", {"filter": "n IS NULL"})
    refused(exact.request("PUT", "/subscriptions/a", {"filter": None}), 403)
    refused(exact.request("POST", "/messages", "x"), 403)
    topic.send("x")
    assert bodies(mine.receive()) == ["x"]


def test_a_publisher_cannot_read_or_list_subscriptions(gateway, topic):
    topic.subscribe("a")
    publisher = Topic(gateway, token=gateway.token("send:prices"))
    assert publisher.send("x")["subscriptions"] == 1
    assert publisher.call("GET")["subscriptions"] == []
    refused(Queue(gateway, "prices-a", publisher.token).request("POST", "/receive"), 403)


def add_site(gateway, name):
    return json.loads(gateway.cli("site", "add", name, "--subscribe", "prices", "--json").stdout)


def test_adding_a_site_again_gives_the_same_token_and_keeps_its_backlog(gateway):
    first = add_site(gateway, "store-1")
    Topic(gateway).send("kept")
    Topic(gateway).call("PUT", "/subscriptions/store-1", {"max_attempts": 9})
    gateway.kill()
    gateway.start()
    assert add_site(gateway, "store-1") == first
    queue = Queue(gateway, "prices-store-1", first["token"])
    assert (bodies(queue.browse()), queue.call("GET")["max_attempts"]) == (["kept"], 9)

    gateway.cli("token", "revoke", first["token_id"])
    assert bodies(Queue(gateway, "prices-store-1", add_site(gateway, "store-1")["token"]).receive()) == ["kept"]
    refused(queue.request("GET"), 401)


def test_a_site_reaches_only_its_own(gateway):
    token = add_site(gateway, "store-1")["token"]
    add_site(gateway, "store-10")
    assert [queue["name"] for queue in gateway.request("GET", "/v1/queues", token=token).json["queues"]] == [
        "prices-store-1"
    ]
    for method, target in [
        ("POST", "/v1/queues/prices-store-10/receive"),
        ("GET", "/v1/queues/prices-store-10-poison/messages"),
        ("GET", "/v1/queues/store-1-calls/messages"),
        ("POST", "/v1/topics/prices/messages"),
        ("PUT", "/v1/topics/prices/subscriptions/store-2"),
        ("DELETE", "/v1/topics/prices/subscriptions/store-10"),
        ("PUT", "/v1/sites/store-2"),
        ("GET", "/r/store-10/"),
    ]:
        refused(gateway.request(method, target, token=token), 403)


def test_the_command_printed_for_a_site_runs(world, gateway):
    origin = world.origin()
    printed = gateway.cli("site", "add", "store-1", "--subscribe", "prices").stdout
    program, *flags = shlex.split(printed.replace("http://127.0.0.1:3000", origin.url))
    world.program(BINARIES / program, *flags)
    Topic(gateway).send("tea: 3")
    assert wait_for(lambda: origin.bodies, "the delivery") == [b"tea: 3"]
    gateway.wait_for_service("store-1")
