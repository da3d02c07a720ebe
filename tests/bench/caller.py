"""A caller that keeps its connection, for what wrk cannot do."""

import http.client
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Target:
    host: str
    port: int
    prefix: str = ""
    token: str | None = None
    ca: Path | None = None


def service(gateway, name="app"):
    return Target("127.0.0.1", gateway.port, f"/r/{name}", gateway.token(f"call:{name}"), gateway.ca)


class Caller:
    def __init__(self, target):
        self.prefix = target.prefix
        self.headers = {"Authorization": f"Bearer {target.token}"} if target.token else {}
        if target.ca:
            context = ssl.create_default_context(cafile=target.ca)
            self.connection = http.client.HTTPSConnection(target.host, target.port, timeout=60, context=context)
        else:
            self.connection = http.client.HTTPConnection(target.host, target.port, timeout=60)
        self.connection.connect()

    def open(self, method, path, body=None, headers=None, statuses=(200,)):
        self.connection.request(method, self.prefix + path, body, self.headers | (headers or {}))
        response = self.connection.getresponse()
        assert response.status in statuses, f"{method} {path} got {response.status}: {response.read(1000)}"
        return response

    def call(self, *arguments, **options):
        return self.open(*arguments, **options).read()

    def close(self):
        self.connection.close()


def call_many(target, count, call, connections=32):
    """The results of `call(caller, number)` for each number below `count`, in no particular order."""

    def share(first):
        with closing(Caller(target)) as caller:
            return [call(caller, number) for number in range(first, count, connections)]

    with ThreadPoolExecutor(connections) as pool:
        return [result for results in pool.map(share, range(connections)) for result in results]
