"""A queue or a topic as its users see it, over the main listener."""

from harness import wait_for


def bodies(messages):
    return [message["body"] for message in messages]


def refused(response, status, *words):
    """Asserts a refusal whose explanation holds each of `words`."""
    assert response.status == status, response.body
    assert response.json["code"] == response.code
    for word in words:
        assert word in response.json["detail"]


class Destination:
    def __init__(self, gateway, path, token):
        self.gateway, self.path, self.token = gateway, path, token or gateway.admin_token

    def request(self, method, tail="", body=None, headers=None):
        return self.gateway.request(method, f"/v1/{self.path}{tail}", body, token=self.token, headers=headers)

    def call(self, method, tail="", body=None, headers=None, status=200):
        response = self.request(method, tail, body, headers)
        assert response.status == status, response.body
        return response.json if response.body else None

    def create(self, **settings):
        self.call("PUT", "", settings or None, status=201)
        return self

    def send(self, body, headers=None):
        return self.call("POST", "/messages", body, headers, status=201)

    def batch(self, *messages):
        """Each is a body, or a whole message."""
        messages = [{"body": message} if isinstance(message, str) else message for message in messages]
        return self.call("POST", "/batch", {"messages": messages}, status=201)


class Queue(Destination):
    def __init__(self, gateway, name="orders", token=None):
        super().__init__(gateway, f"queues/{name}", token)
        self.name = name

    @property
    def poison(self):
        return Queue(self.gateway, f"{self.name}-poison", self.token)

    @property
    def counts(self):
        """Those that are not zero."""
        return {state: count for state, count in self.call("GET")["counts"].items() if count}

    def wait_for_counts(self, **counts):
        wait_for(lambda: self.counts == counts, f"{self.name} to count {counts}")

    def receive(self, **options):
        return self.call("POST", "/receive", {"max": 1000} | options)["messages"]

    def next(self, **options):
        [message] = self.receive(max=1, wait="25s", **options)
        return message

    def settle(self, verb, *messages, **options):
        """Returns the leases that were lost."""
        return self.call("POST", f"/{verb}", {"leases": [message["lease"] for message in messages], **options})["lost"]

    def browse(self, query="max=1000"):
        return self.call("GET", f"/messages?{query}")["messages"]

    def redrive(self, **options):
        return self.call("POST", "/redrive", options)["redriven"]


class Topic(Destination):
    def __init__(self, gateway, name="prices", token=None):
        super().__init__(gateway, f"topics/{name}", token)
        self.name = name

    def subscribe(self, name, **settings):
        self.call("PUT", f"/subscriptions/{name}", settings, status=201)
        return Queue(self.gateway, f"{self.name}-{name}", self.token)
