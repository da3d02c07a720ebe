"""What crosses between caller and origin unchanged, and what neither can forge: alike for live and stored calls."""

import gzip
import hashlib
import hmac

import pytest
from shop import Shop


@pytest.fixture(params=[{}, {"Prefer": "respond-async"}], ids=["live", "stored"])
def call(request):
    """Makes a call, and returns the origin's response by whichever way it comes."""

    def call(shop, path="/", headers=None, **options):
        response = shop.call("POST", path, headers=request.param | (headers or {}), **options)
        assert response.code or (response.status == 202) == bool(request.param)
        return shop.response(response.json["id"]) if response.status == 202 else response

    return call


def test_set_cookie_lines_stay_apart(world, call):
    cookies = [f"{name}=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT" for name in "abc"]
    shop = Shop(world, lambda request: (201, b"made", [("Set-Cookie", cookie) for cookie in cookies])).connect()

    response = call(shop)

    assert (response.status, response.body, response.headers.get_all("Set-Cookie")) == (201, b"made", cookies)


def test_the_path_and_query_arrive_byte_for_byte(world, call):
    shop = Shop(world).connect(base="/base")
    targets = ["/a%2Fb/%7e%7E%20+", "/[1]/x;v=2?f[a]=1&f[a]=2&f[]=", "/?a=1&a=2&a&=&b=%zz%00", "//a//", "/x?", "/%FF"]
    targets += ["/a/../b/./c", "/a..b/...?up=../../.."]

    assert [call(shop, target).status for target in targets] == [200] * len(targets)

    assert [request.target for request in shop.origin.requests] == [f"/base{target}" for target in targets]


def test_dot_segments_cannot_leave_the_base_path_or_the_tokens_scope(world, call):
    shop = Shop(world)
    shop.connect("--expose", f"payroll={shop.origin.url}/payroll", base="/base")

    for target in ["/..", "/../payroll/", "/a/../../x", "/%2e%2E/x", "/..%2fx", "/..%5cx", "/..;/x", "//../x"]:
        assert call(shop, target).status == 400, target
    assert call(shop, "%2F..%2Fpayroll/").status in (400, 403)

    assert not shop.origin.requests and shop.holds_nothing()


def test_a_caller_cannot_forge_what_postern_tells_the_origin(world, call):
    shop = Shop(world).connect()
    names = ["Postern-Caller", "postern_caller", "POSTERN.CALLER", "Postern-Call-Id", "Postern-Attempt", "Postern-New"]
    names += ["Postern-Queued-At", "Postern-Outbox", "X-Forwarded-For", "X_Forwarded_For", "X-Forwarded-Host"]
    names += ["X-Forwarded-Proto", "X-Forwarded-Prefix", "Forwarded"]
    # Naming a header in Connection asks a proxy to drop it.
    headers = dict.fromkeys(names, "forged") | {"Connection": "Postern-Caller, X-Forwarded-For", "X-Own": "a,  b"}

    assert call(shop, headers=headers).status == 200

    seen = shop.origin.requests[0].headers
    assert "forged" not in seen.values()
    expected = {
        "Postern-Caller": ["till"],
        "X-Forwarded-For": ["127.0.0.1"],
        "X-Forwarded-Host": [f"127.0.0.1:{shop.gateway.port}"],
        "X-Forwarded-Proto": ["http"],
        "X-Forwarded-Prefix": ["/r/shop"],
        "X-Own": ["a,  b"],
    }
    assert {name: seen.get_all(name) for name in expected} == expected


def test_an_origin_cannot_speak_for_postern_or_escape_the_sandbox(world, call):
    forged = [(name, "forged") for name in ["Postern-Error", "postern_error", "Postern-Call-Id", "Postern-New"]]
    shop = Shop(world, lambda request: (200, b"<p>", [*forged, ("Content-Security-Policy", "img-src *")])).connect()

    response = call(shop)

    assert response.status == 200 and "forged" not in response.headers.values()
    own, added = response.headers.get_all("Content-Security-Policy")
    assert own == "img-src *" and added.startswith("sandbox") and "allow-same-origin" not in added


def test_a_postern_token_never_reaches_the_origin_and_its_own_credentials_do(world, call):
    shop = Shop(world).connect()
    ours = {"Postern-Authorization": f"Bearer {shop.token}"}

    call(shop)
    call(shop, headers=ours)
    call(shop, headers=ours | {"Authorization": "Basic b3du"})
    shop.gateway.api("PUT", "services/shop", {"public": True, "offline": "queue"})
    call(shop)
    call(shop, token="the-origins-own")

    seen = [request.headers for request in shop.origin.requests]
    assert [headers["Authorization"] for headers in seen] == [None, None, "Basic b3du", None, "Bearer the-origins-own"]
    assert not any(shop.token in str(headers) for headers in seen)


def test_stored_bodies_keep_their_signatures_across_a_restart(world):
    def sign(body):
        return hmac.new(b"secret", body, hashlib.sha256).hexdigest()

    shop = Shop(world, lambda request: (200 if request.headers["X-Sig"] == sign(request.body) else 401, request.body))
    bodies = {
        b'\xef\xbb\xbf{ "b" :\t1.0 ,\r\n"a":"\\u00e9" }\n\n': {"Content-Type": "application/json"},
        gzip.compress(b"{}" * 999): {"Content-Type": "application/json", "Content-Encoding": "gzip"},
        bytes(range(256)): {"Content-Type": "text/plain; charset=utf-8", "X-Name": "caf\xe9"},
        b"": {},
    }
    calls = [shop.store(body, headers=headers | {"X-Sig": sign(body)}) for body, headers in bodies.items()]

    shop.gateway.kill()
    shop.gateway.start()
    shop.connect()

    assert [(response.status, response.body) for response in map(shop.response, calls)] == [(200, b) for b in bodies]
    for request, headers in zip(shop.origin.requests, bodies.values(), strict=True):
        assert {name: request.headers[name] for name in headers} == headers
