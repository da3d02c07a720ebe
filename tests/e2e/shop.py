"""One service, `shop`, with its origin, its agent and a caller."""

import threading

from harness import wait_for

ASYNC = {"Prefer": "respond-async"}
QUICK_RETRIES = {"retry_delay": "10ms", "retry_delay_max": "50ms"}


class Shop:
    """Starts offline: the origin runs, and no agent does until `connect`."""

    def __init__(self, world, handler=None, *flags, **settings):
        self.world, self.gateway, self.origin = world, world.gateway(*flags), world.origin(handler)
        self.gateway.api("PUT", "services/shop", settings)
        self.token = self.gateway.token("call:shop", subject="till")

    def connect(self, *flags, base="", **options):
        self.agent = self.world.agent(self.gateway, "--expose", f"shop={self.origin.url}{base}", *flags, **options)
        return self

    def call(self, method="POST", path="/", body=None, **options):
        return self.gateway.request(method, f"/r/shop{path}", body, **{"token": self.token} | options)

    def store(self, body=b"", method="POST", path="/", **options):
        """Makes a call that must get a 202, and returns its id."""
        response = self.call(method, path, body, **options)
        assert response.status == 202, response.body
        return response.json["id"]

    def ask(self, path, method="GET", **options):
        return self.gateway.request(method, f"/v1/calls/{path}", **{"token": self.token} | options)

    def receipt(self, call):
        return self.gateway.api("GET", f"calls/{call}")

    def outcome(self, call):
        """The receipt, once the call has finished."""
        return self.gateway.api("GET", f"calls/{call}?wait=25s")

    def response(self, call):
        return self.ask(f"{call}/response?wait=25s")

    def counts(self):
        return self.gateway.api("GET", "services/shop")["counts"]

    def holds_nothing(self):
        return not any(self.counts().values())

    def poisoned(self):
        return self.gateway.api("GET", "queues/shop-calls-poison/messages")["messages"]

    def wait_for_requests(self, count):
        wait_for(lambda: len(self.origin.requests) >= count, f"{count} requests at the origin")


class Gate:
    """An origin's handler that echoes, but holds the requests whose bodies are given until it is opened."""

    def __init__(self, *bodies):
        self.bodies, self.opened = bodies, threading.Event()
        self.open = self.opened.set

    def __call__(self, request):
        if request.body in self.bodies:
            self.opened.wait(60)
        return 200, request.body


def answers(*statuses, headers=()):
    """An origin's handler that gives each status in turn, and then the last for ever."""
    left = list(statuses)
    return lambda request: (left.pop(0) if len(left) > 1 else left[0], request.body, headers)
