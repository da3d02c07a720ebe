"""The `postern` command, as a person or a script uses it."""

import base64
import json
import os
import pty
import re
import subprocess

import openapi_spec_validator
import pytest
from harness import BINARIES, ENVIRONMENT, run, wait_for
from queue_client import Queue, bodies

LINES = ["tea, 3", "  żółw 🐢", '{"n": 1}']
ESCAPES = "a\x1b]0;title\x07\x1b[2J\x9b31m\rb"


@pytest.fixture
def queue(gateway):
    return Queue(gateway).create()


def as_json(gateway, *arguments, **options):
    return json.loads(gateway.cli(*arguments, "--json", **options).stdout)


def table(gateway, *arguments):
    """A dict for each row, by heading."""
    head, *rows = (re.split(r" {2,}", line.strip()) for line in gateway.cli(*arguments).stdout.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def fields(gateway, *arguments):
    return dict(line.split(None, 1) for line in gateway.cli(*arguments).stdout.splitlines())


def failure(done):
    assert done.returncode != 0 and done.stdout == ""
    return done.stderr


def test_a_queue_is_set_shown_listed_purged_and_deleted(gateway):
    assert "postern queue set" in gateway.cli("queue", "list").stdout
    gateway.cli("queue", "set", "Orders", "--lease", "5m", "--max-attempts", 2, "--when-full", "drop-oldest")
    gateway.cli("queue", "set", "orders", "--max-attempts", "default")
    shown = fields(gateway, "queue", "show", "orders")
    assert (shown["lease"], shown["max_attempts"], shown["when_full"]) == ("5m", "5", "drop-oldest")
    assert as_json(gateway, "queue", "show", "orders") == gateway.api("GET", "queues/orders")
    gateway.cli("queue", "send", "orders", "tea")
    assert [(row["QUEUE"], row["READY"]) for row in table(gateway, "queue", "list")] == [("orders", "1")]
    assert as_json(gateway, "queue", "purge", "orders") == {"purged": 1}
    assert "orders" in gateway.cli("queue", "delete", "orders").stdout
    assert as_json(gateway, "queue", "list") == {"queues": []}


def test_send_takes_its_options_and_peek_and_receive_show_them(gateway, queue):
    options = ["--key", "k", "--content-type", "a/b", "-p", "n=7", "-p", "zip=01234", "-p", "q=a=b", "-p", "ok=true"]
    sent = as_json(gateway, "queue", "send", "orders", "tea", *options)
    gateway.cli("queue", "send", "orders", "later", "--delay", "1h")
    peeked = [(row["STATE"], row["KEY"], row["BODY"]) for row in table(gateway, "queue", "peek", "orders")]
    assert peeked == [("ready", "k", "tea"), ("delayed", "-", "later")]
    got = as_json(gateway, "queue", "receive", "orders")
    assert (got["id"], got["content_type"]) == (sent["id"], "a/b")
    assert got["properties"] == {"n": 7, "zip": "01234", "q": "a=b", "ok": True}
    assert queue.counts == {"delayed": 1}


def test_a_property_that_only_looks_like_a_number_keeps_its_digits(gateway, queue):
    gateway.cli("queue", "send", "orders", "x", "-p", "iccid=89441000301234567891", "-p", "commit=1234e56")
    assert queue.next()["properties"] == {"iccid": "89441000301234567891", "commit": "1234e56"}


def test_lines_from_standard_input_come_back_in_order(gateway, queue):
    lines = "".join(f"{n}\n" for n in range(2500))
    assert as_json(gateway, "queue", "send", "orders", input=lines) == {"sent": 2500, "duplicates": 0}
    first = gateway.cli("queue", "receive", "orders", "--max", 1200).stdout
    assert queue.counts == {"ready": 1300}
    assert first + gateway.cli("queue", "receive", "orders", "--all").stdout == lines
    assert (gateway.cli("queue", "receive", "orders").stdout, queue.counts) == ("", {})


def test_files_are_read_as_editors_save_them(gateway, queue, tmp_path):
    file = tmp_path / "my messages.txt"
    for mark, encoding in [("", "utf-8"), *(("\ufeff", name) for name in ["utf-8", "utf-16-le", "utf-16-be"])]:
        for text in ["\n".join(LINES), "\r\n".join(LINES) + "\r\n", "\n\n".join(LINES) + "\n \n"]:
            file.write_bytes((mark + text).encode(encoding))
            gateway.cli("queue", "send", "orders", "--file", file)
            assert bodies(queue.receive()) == LINES, (encoding, text)


def test_a_file_that_is_not_text_is_refused_by_line_or_sent_whole(gateway, queue, tmp_path):
    file = tmp_path / "messages"
    for content, place in [(b"ok\ncaf\xe9\n", "line 2"), ("ok\n".encode("utf-16-le"), "line 1"), (b"a\rb\r", "line 1")]:
        file.write_bytes(content)
        message = failure(gateway.cli("queue", "send", "orders", "-f", file, check=False))
        assert place in message
        stored = bodies(queue.receive())
        assert not stored or (stored == ["ok"] and "1 sent" in message)
    file.write_bytes(b"\xff\xfe\r\n\0")
    gateway.cli("queue", "send", "orders", "-f", file, "--whole")
    assert base64.b64decode(queue.next()["body_base64"]) == file.read_bytes()


def test_an_idempotency_key_makes_a_file_safe_to_send_again(gateway, queue):
    send = ["queue", "send", "orders", "--idempotency-key", "import"]
    gateway.cli(*send, input="a\na\n")
    assert as_json(gateway, *send, input="a\na\nb\n") == {"sent": 3, "duplicates": 2}
    assert bodies(queue.browse()) == ["a", "a", "b"]


def test_messages_that_were_not_acknowledged_or_not_printed_come_back(gateway, queue):
    queue.send("tea")
    assert gateway.cli("queue", "receive", "orders", "--no-ack", "--lease", "10ms").stdout == "tea\n"
    queue.wait_for_counts(ready=1)
    reader, writer = os.pipe()
    os.close(reader)
    command = [BINARIES / "postern", "queue", "receive", "orders", "--lease", "10ms", "--data", gateway.data]
    subprocess.run(command, stdout=writer, env=ENVIRONMENT, timeout=60, check=False)
    os.close(writer)
    assert queue.next()["attempt"] == 3


def test_follow_and_listen_print_as_messages_come(world, gateway, queue):
    follower = world.program(BINARIES / "postern", "queue", "receive", "orders", "--follow", "--data", gateway.data)
    for body in ["first", "second"]:
        queue.send(body)
        follower.wait_for_log(body)
    listener = world.program(BINARIES / "postern", "channel", "listen", "Shop/*", "--data", gateway.data)
    wait_for(lambda: as_json(gateway, "channel", "send", "Shop/1", "open")["receivers"], "the listener")
    listener.wait_for_log("Shop/1 open\n")


def test_poison_is_shown_with_its_reason_and_redriven(gateway, queue):
    queue.batch("a", "b")
    queue.settle("reject", *queue.receive(), error="out of tea")
    _, second = table(gateway, "queue", "peek", "orders-poison")
    assert (second["STATE"], second["ERROR"]) == ("rejected", "out of tea")
    assert as_json(gateway, "queue", "redrive", "orders", second["ID"]) == {"redriven": 1}
    gateway.cli("queue", "redrive", "orders")
    assert bodies(queue.browse()) == ["b", "a"]


def test_control_characters_reach_a_pipe_but_never_a_terminal(gateway, queue):
    queue.batch(*[{"body": ESCAPES, "key": ESCAPES}] * 2)
    queue.settle("reject", queue.next(), error=ESCAPES)
    for arguments in [["peek", "orders"], ["peek", "orders-poison"], ["receive", "orders"]]:
        screen, terminal = pty.openpty()
        command = [BINARIES / "postern", "queue", *arguments, "--data", gateway.data]
        subprocess.run(command, stdout=terminal, env=ENVIRONMENT, timeout=60, check=True)
        shown = ""
        while not re.search(r"b *\r\n$", shown):
            shown += os.read(screen, 1 << 16).decode()
        os.close(terminal), os.close(screen)
        assert "title" in shown and not re.search("[\x07\x1b\x9b]|\r(?!\n)", shown)
    assert gateway.cli("queue", "receive", "orders-poison", text=False).stdout == f"{ESCAPES}\n".encode()


def test_topic_verbs(gateway):
    gateway.cli("topic", "set", "prices")
    gateway.cli("topic", "subscribe", "prices", "big", "--filter", "total > 100", "--max-attempts", 2)
    gateway.cli("topic", "subscribe", "prices", "all")
    assert fields(gateway, "topic", "send", "prices", "tea", "-p", "total=3")["subscriptions"] == "1"
    gateway.cli("topic", "publish", "prices", "-p", "total=300", input="a\nb\n")
    shown = [(row["QUEUE"], row["READY"], row["FILTER"]) for row in table(gateway, "topic", "show", "prices")]
    assert shown == [("prices-all", "3", "-"), ("prices-big", "2", "total > 100")]
    gateway.cli("topic", "unsubscribe", "prices", "all")
    assert table(gateway, "topic", "list") == [{"TOPIC": "prices", "SUBSCRIPTIONS": "1"}]
    gateway.cli("topic", "delete", "prices")
    assert as_json(gateway, "topic", "list") == {"topics": []}


def test_service_call_agent_status_and_events_verbs(world, gateway):
    assert as_json(gateway, "service", "set", "erp", "--timeout", "5m", "--max-attempts", 1)["timeout"] == "5m"
    token = gateway.token("call:erp")
    kept, cancelled = (gateway.request("POST", f"/r/erp/{path}", "tea", token=token).json["id"] for path in "ab")
    assert [(row["ID"], row["TARGET"]) for row in table(gateway, "call", "list", "erp")] == [
        (kept, "/a"),
        (cancelled, "/b"),
    ]
    assert fields(gateway, "call", "cancel", cancelled)["state"] == "cancelled"
    assert [(row["STATE"], row["QUEUED"]) for row in table(gateway, "service", "list")] == [("offline", "1")]

    origin = world.origin(lambda request: (200, b"served") if request.headers["X-Key"] == "new" else (401, b""))
    world.agent(gateway, "--expose", f"erp={origin.url}", token=gateway.token("listen:erp", subject="shop"))
    assert as_json(gateway, "call", "show", kept, "--wait", "30s")["state"] == "failed"
    assert [row["ID"] for row in table(gateway, "call", "list", "erp", "--poison")] == [kept]
    gateway.cli("call", "redrive", "erp", "-H", "X-Key: new")
    assert gateway.cli("call", "response", kept, "--wait", "30s").stdout == "served"

    assert [(row["AGENT"], row["SERVICES"]) for row in table(gateway, "agent", "list")] == [("shop", "erp")]
    assert fields(gateway, "agent", "show", "shop")["connected"] == "true"
    assert "1 connected" in gateway.cli("status").stdout
    assert as_json(gateway, "status")["agents_connected"] == 1
    assert "redriven" in gateway.cli("events").stdout
    assert gateway.cli("share", "erp", "--subject", "ann").stdout.startswith("http://erp.localhost:")
    assert fields(gateway, "service", "show", "erp")["state"] == "online"
    gateway.cli("service", "set", "spare")
    gateway.cli("service", "delete", "spare")
    assert [service["name"] for service in as_json(gateway, "service", "list")["services"]] == ["erp"]


def test_a_token_made_here_works_from_variables_until_revoked(gateway, queue, tmp_path):
    token = gateway.cli("token", "create", "--subject", "till", "--allow", "send:orders").stdout
    remote = {"env": {"POSTERN_URL": gateway.url, "POSTERN_TOKEN": token}, "cwd": tmp_path}
    gateway.cli("token", "rotate-key")
    run("postern", "queue", "send", "orders", "tea", **remote)
    assert "receive:orders" in failure(run("postern", "queue", "receive", "orders", check=False, **remote))
    [row] = [row for row in table(gateway, "token", "list") if row["SUBJECT"] == "till"]
    gateway.cli("token", "revoke", row["ID"])
    assert "revoked" in failure(run("postern", "queue", "send", "orders", "tea", check=False, **remote))
    assert queue.counts == {"ready": 1}


def test_mistakes_fail_and_say_what_to_do(world, gateway, queue):
    for arguments, advice in [
        (["queue", "send", "ordres", "tea"], "postern queue set ordres"),
        (["queue", "set", "orders", "--lease", "soon"], "lease"),
        (["queue", "send", "orders", "--file", "missing.txt"], "missing.txt"),
        (["queue", "send", "orders", "tea", "-p", "region"], "NAME=VALUE"),
        (["topic", "subscribe", "prices", "a"], "postern topic set prices"),
        (["status", "--url", f"http://127.0.0.1:{world.port()}"], "is it running"),
        (["status", "--url", world.origin().url, "--json"], "not from Postern"),
    ]:
        assert advice in failure(gateway.cli(*arguments, check=False))


def test_check_names_the_fault_in_a_config_file_and_creates_nothing(tmp_path):
    def check(text):
        (tmp_path / "postern.toml").write_text(text)
        return run("postern", "check", "--config", "postern.toml", cwd=tmp_path, check=False)

    assert check('\ufeff[queues.orders]\r\nlease = "5m"\r\n[topics.prices.subscriptions.a]\r\n').returncode == 0
    for text, words in [
        ("[queues.orders]\nleese = 5", ["orders", "leese"]),
        ("[queue.orders]", ["queue"]),
        ("[queues.orders]\nlease = 5m", ["postern.toml", "line 2"]),
        ('[topics.prices.subscriptions.eu]\nfilter = "a = = 1"', ["eu", "filter"]),
        ("[queues.prices]\n[topics.prices]", ["prices"]),
        ("[queues.Orders]\nlease = 5\n[queues.orders]\nlease = 9", ["orders"]),
    ]:
        message = failure(check(text))
        assert all(word in message for word in words), message
    assert [path.name for path in tmp_path.iterdir()] == ["postern.toml"]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_completions_know_the_verbs_and_flags(shell):
    script = run("postern", "completions", shell).stdout
    assert "redrive" in script and "max-attempts" in script


def test_bash_completes_a_verb():
    complete = "COMP_WORDS=(postern queue red); COMP_CWORD=2; _postern postern red queue; echo $COMPREPLY"
    script = run("postern", "completions", "bash").stdout + complete
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout == "redrive\n"


def test_the_openapi_document_is_valid_and_needs_no_token(gateway):
    document = gateway.request("GET", "/v1/openapi.json").json
    openapi_spec_validator.validate(document)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) <= set(
        document["components"]["schemas"]
    )
    for verb in ["messages", "batch", "receive", "ack", "renew", "release", "reject", "redrive"]:
        responses = document["paths"][f"/v1/queues/{{queue}}/{verb}"]["post"]["responses"]
        assert any(status.startswith("2") for status in responses), verb
