"""Programs that know nothing of Postern, used through it: git, gRPC, WebSocket clients and ssh."""

import getpass
import os
import queue
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
from harness import ENVIRONMENT
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync import client as websocket_client
from websockets.sync import server as websocket_server
from wire import Server, connect, publish, read_to_end, read_until

GIT_ENVIRONMENT = ENVIRONMENT | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(*arguments, env=None, **options):
    command = ["git", "-c", "user.name=Ann", "-c", "user.email=ann@example.com", *map(str, arguments)]
    done = subprocess.run(command, env=GIT_ENVIRONMENT | (env or {}), capture_output=True, timeout=60, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def git_backend(root):
    def handler(request):
        path, _, query = request.target.partition("?")
        env = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()}
        env |= {"GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"REQUEST_METHOD": request.method, "CONTENT_TYPE": request.headers.get("Content-Type", "")}
        env |= {"REMOTE_USER": request.headers["Postern-Caller"]}
        head, _, body = git("http-backend", env=env, input=request.body).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return int(headers.pop("Status", "200")[:3]), body, list(headers.items())

    return handler


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_git_pushes_and_clones(world, tmp_path, version):
    gateway, origin = world.gateway(tls=True), world.origin(git_backend(tmp_path))
    world.agent(gateway, "--expose", f"git={origin.url}")
    git("init", "--bare", "-b", "main", tmp_path / "shop.git")
    git("init", "-b", "main", tmp_path / "mine")
    # Past 1 MiB, git sends a push without its length.
    content = os.urandom(3 << 20)
    (tmp_path / "mine" / "data").write_bytes(content)
    git("-C", tmp_path / "mine", "add", "data")
    git("-C", tmp_path / "mine", "commit", "-m", "Add data")

    url, trust = f"{gateway.url}/r/git/shop.git", {"GIT_SSL_CAINFO": str(gateway.ca)}
    authorization = f"http.extraHeader=Authorization: Bearer {gateway.token('call:git')}"
    settings = ["-c", authorization, "-c", f"http.version={version}"]
    git(*settings, "-C", tmp_path / "mine", "push", url, "main", env=trust)
    git(*settings, "clone", url, tmp_path / "theirs", env=trust)
    assert (tmp_path / "theirs" / "data").read_bytes() == content


class Shop:
    """A gRPC service whose messages are plain bytes."""

    def __init__(self):
        self.cancelled = threading.Event()

    def echo(self, message, context):
        context.set_trailing_metadata([("caller", dict(context.invocation_metadata())["postern-caller"])])
        return message

    def refuse(self, _, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such order")

    def break_off(self, message, context):
        yield message
        context.abort(grpc.StatusCode.DATA_LOSS, "the rest is gone")

    def chat(self, messages, context):
        context.add_callback(self.cancelled.set)
        return (message.upper() for message in messages)

    def start(self):
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(self.echo),
            "Refuse": grpc.unary_unary_rpc_method_handler(self.refuse),
            "BreakOff": grpc.unary_stream_rpc_method_handler(self.break_off),
            "Chat": grpc.stream_stream_rpc_method_handler(self.chat),
        }
        self.server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Shop", methods)])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()
        return self

    def close(self):
        self.server.stop(0).wait()


@pytest.fixture(params=["plain", "tls"])
def shop(request, world):
    gateway, shop = world.gateway(tls=request.param == "tls"), world.keep(Shop().start())
    shop.agent = world.agent(gateway, "--expose", f"shop=h2c://127.0.0.1:{shop.port}")
    address = f"127.0.0.1:{gateway.port}"
    options = [("grpc.default_authority", "shop.localhost"), ("grpc.enable_http_proxy", 0)]
    if gateway.ca:
        # gRPC matches no wildcard that has a single label after it, so it checks the certificate's other name.
        options.append(("grpc.ssl_target_name_override", "localhost"))
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(gateway.ca.read_bytes()), options)
    else:
        channel = grpc.insecure_channel(address, options)
    shop.channel = world.keep(channel)
    shop.options = {"metadata": [("authorization", f"Bearer {gateway.token('call:shop')}")], "timeout": 30}
    return shop


def test_grpc_unary_calls_carry_their_status_and_trailers(shop):
    message = os.urandom(1 << 20)
    reply, call = shop.channel.unary_unary("/Shop/Echo").with_call(message, **shop.options)
    assert (reply, dict(call.trailing_metadata())["caller"]) == (message, "tester")

    # This reply is trailers only.
    with pytest.raises(grpc.RpcError) as refusal:
        shop.channel.unary_unary("/Shop/Refuse")(b"", **shop.options)
    assert (refusal.value.code(), refusal.value.details()) == (grpc.StatusCode.NOT_FOUND, "no such order")

    shop.agent.stop()
    with pytest.raises(grpc.RpcError) as offline:
        shop.channel.unary_unary("/Shop/Echo")(b"", **shop.options)
    assert offline.value.code() == grpc.StatusCode.UNAVAILABLE


def test_grpc_streams_flow_both_ways_and_end_with_their_status(shop):
    outgoing = queue.Queue()
    replies = shop.channel.stream_stream("/Shop/Chat")(iter(outgoing.get, None), **shop.options)
    for word in [b"one", b"two", b"three"]:
        outgoing.put(word)
        assert next(replies) == word.upper()
    outgoing.put(None)
    assert (list(replies), replies.code()) == ([], grpc.StatusCode.OK)

    replies = shop.channel.unary_stream("/Shop/BreakOff")(b"first", **shop.options)
    assert next(replies) == b"first"
    assert (replies.code(), replies.details()) == (grpc.StatusCode.DATA_LOSS, "the rest is gone")


def test_cancelling_a_grpc_stream_reaches_the_server(shop):
    outgoing = queue.Queue()
    replies = shop.channel.stream_stream("/Shop/Chat")(iter(outgoing.get, None), **shop.options | {"timeout": 120})
    outgoing.put(b"one")
    assert next(replies) == b"ONE"
    replies.cancel()
    outgoing.put(None)
    assert shop.cancelled.wait(30)


@pytest.fixture
def websocket_url(world, gateway):
    def echo(connection):
        for message in connection:
            if message == "bye":
                return connection.close(4001, "as you wish")
            connection.send(message)

    def admit(connection, request):
        return connection.respond(403, "not here") if request.path == "/private" else None

    server = websocket_server.serve(echo, "127.0.0.1", 0, subprotocols=["chat"], process_request=admit, max_size=None)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    publish(world, gateway, f"http://127.0.0.1:{server.socket.getsockname()[1]}")
    yield f"ws://127.0.0.1:{gateway.port}/r/app"
    server.shutdown()


def test_a_websocket_carries_messages_pings_and_its_close_code(websocket_url):
    with websocket_client.connect(websocket_url, subprotocols=["chat"], max_size=None, proxy=None) as connection:
        assert connection.subprotocol == "chat"
        for message in ["grüß dich", os.urandom(3 << 20), ""]:
            connection.send(message)
            assert connection.recv(30) == message
        assert connection.ping().wait(30)
        connection.send("bye")
        with pytest.raises(ConnectionClosed) as closed:
            connection.recv(30)
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4001, "as you wish")


def test_an_origin_can_refuse_a_websocket(websocket_url):
    with pytest.raises(InvalidStatus) as refusal, websocket_client.connect(f"{websocket_url}/private", proxy=None):
        pass
    assert (refusal.value.response.status_code, refusal.value.response.body) == (403, b"not here")


def forward(world, gateway, origin_port, right="call:db"):
    """Returns the agent of a second site, and its port that leads to the first site's origin."""
    world.agent(gateway, "--expose", f"db=tcp://127.0.0.1:{origin_port}")
    port = world.port()
    return world.agent(gateway, "--forward", f"127.0.0.1:{port}=db", token=gateway.token(right)), port


def test_ssh_runs_a_command_at_another_site(world, gateway, tmp_path):
    for key in ["host", "user"]:
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    if os.geteuid() == 0:
        # As root, sshd needs the folder that its service unit would have made.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    sshd_port = world.port()
    settings = [f"ListenAddress=127.0.0.1:{sshd_port}", f"AuthorizedKeysFile={tmp_path}/user.pub", "StrictModes=no"]
    settings += ["PidFile=none", "PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
    program = shutil.which("sshd") or "/usr/sbin/sshd"
    sshd = world.program(program, "-De", "-f", os.devnull, "-h", tmp_path / "host", *(f"-o{s}" for s in settings))
    sshd.wait_for_log("Server listening")
    _, port = forward(world, gateway, sshd_port)

    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    command = ["ssh", "-F", os.devnull, "-i", tmp_path / "user", f"-oUserKnownHostsFile={tmp_path}/known"]
    command += ["-oBatchMode=yes", "-oIdentityAgent=none", "-p", str(port), f"{getpass.getuser()}@127.0.0.1"]
    content = os.urandom(4 << 20)
    done = subprocess.run([*command, "cat; exit 7"], input=content, capture_output=True, timeout=60)
    assert done.returncode == 7, (done.stderr, sshd.log)
    assert done.stdout == content


def reverse(connection):
    connection.sendall(read_to_end(connection)[::-1])


def ask(port, question, source="127.0.0.1"):
    """Closes its own half first, then reads the answer."""
    with connect(port, source) as connection:
        with suppress(OSError):
            connection.sendall(question)
            connection.shutdown(socket.SHUT_WR)
        return read_to_end(connection)


def test_a_tcp_caller_that_closes_its_half_still_gets_the_answer(world, gateway):
    _, port = forward(world, gateway, world.keep(Server(reverse)).port)
    question = os.urandom(2 << 20)
    assert ask(port, question) == question[::-1]


def test_a_tcp_origin_that_closes_its_half_still_hears_the_caller(world, gateway):
    heard = queue.Queue()

    def greet(connection):
        connection.sendall(b"hello")
        connection.shutdown(socket.SHUT_WR)
        heard.put(read_until(connection, b"\n"))

    _, port = forward(world, gateway, world.keep(Server(greet)).port)
    with connect(port) as connection:
        assert read_to_end(connection) == b"hello"
        connection.sendall(b"goodbye\n")
        assert heard.get(timeout=30) == b"goodbye\n"


def test_forwarding_needs_the_right_to_call(world, gateway):
    origin = world.keep(Server(reverse))
    agent, port = forward(world, gateway, origin.port, right="call:other")
    assert ask(port, b"abc") == b""
    agent.wait_for_log("cannot forward.*call:db")
    assert not origin.connections


def test_a_public_tcp_port_admits_only_its_address_ranges(world):
    origin, port = world.keep(Server(reverse)), world.port()
    gateway = world.gateway("--tcp-listen", f"127.0.0.1:{port}=db,127.0.0.2,127.0.1.0/24")
    world.agent(gateway, "--expose", f"db=tcp://127.0.0.1:{origin.port}")
    answers = [ask(port, b"abc", source) for source in ["127.0.0.1", "127.0.0.2", "127.0.1.9", "127.0.2.9"]]
    assert answers == [b"", b"cba", b"cba", b""]
    assert len(origin.connections) == 2


def test_an_http_call_never_reaches_a_tcp_origin(world, gateway):
    origin = world.keep(Server(reverse))
    publish(world, gateway, f"tcp://127.0.0.1:{origin.port}")
    response = gateway.request("GET", "/r/app/")
    assert (response.status, origin.connections) == (400, [])
    assert "--forward" in response.json["detail"]
