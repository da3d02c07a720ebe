"""Who may call a service, by which name, from where and how often."""

import json
import time
from urllib.parse import urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from harness import wait_for
from wire import Gate, begin, publish, response_on


def expose(world, gateway, *names, handler=None):
    origin = world.origin(handler)
    world.agent(gateway, *(f"--expose={name}={origin.url}" for name in names))
    return origin


def outcome(gateway, token, target="/r/app/"):
    """The error's code, or else the status."""
    response = gateway.request("GET", target, token=token)
    return response.code or response.status


def test_on_a_services_host_every_path_is_the_origins(world):
    gateway, origin = world.gateway("--public-url", "https://gw.test"), world.origin(lambda r: (200, r.target.encode()))
    publish(world, gateway, origin.url, hosts=["shop.example"])
    for host in ["app.gw.test", "APP.gw.test:443", "app.localhost", "shop.example", "shop.example."]:
        for path in ["/", "/v1/status", "/healthz", "/r/other/x"]:
            assert gateway.request("GET", path, headers={"Host": host}).body == path.encode()
            seen = origin.requests[-1].headers
            assert (seen["X-Forwarded-Host"], seen["X-Forwarded-Prefix"]) == (host, None)
    for host in ["gw.test", "appgw.test", "app.gw.test.example", "other.gw.test"]:
        assert gateway.request("GET", "/", headers={"Host": host}).code == "not-found"


def test_a_host_belongs_to_one_service_and_a_private_one_still_needs_a_token(world, gateway):
    expose(world, gateway, "app")
    gateway.api("PUT", "services/app", {"hosts": ["shop.example"]})
    assert gateway.request("GET", "/", headers={"Host": "shop.example"}).status == 401
    assert (
        gateway.request("PUT", "/v1/services/b", {"hosts": ["Shop.example"]}, token=gateway.admin_token).status == 409
    )
    gateway.api("PUT", "services/app", {"hosts": []})
    assert gateway.request("GET", "/", headers={"Host": "shop.example"}).status == 404


def sign_in(gateway):
    """Follows a new link to `app`. Returns the headers that a browser would send from then on, and the response."""
    link = urlsplit(gateway.cli("share", "app", "--subject", "ann").stdout.strip())
    assert link.netloc == f"app.localhost:{gateway.port}"
    response = gateway.request("GET", f"{link.path}?{link.query}", headers={"Host": link.netloc})
    return {"Host": link.netloc, "Cookie": response.headers["Set-Cookie"].split(";")[0]}, response


@pytest.mark.parametrize("tls", [False, True])
def test_a_share_link_signs_a_browser_in_with_a_cookie_that_the_origin_never_sees(world, tls):
    gateway = world.gateway(tls=tls)
    origin = expose(world, gateway, "app")
    browser, response = sign_in(gateway)
    assert (response.status, response.headers["Location"], origin.requests) == (303, "/", [])
    cookie = response.headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie and "Domain" not in cookie
    assert cookie.startswith("__Host-") == ("Secure" in cookie) == tls

    assert gateway.request("GET", "/", headers=browser | {"Cookie": f"a=1; {browser['Cookie']}; b=2"}).status == 200
    seen = origin.requests[0].headers
    assert (seen["Cookie"], seen["Postern-Caller"]) == ("a=1; b=2", "ann")


def test_a_share_opens_one_service_until_it_is_revoked(world, gateway):
    expose(world, gateway, "app", "other")
    browser, _ = sign_in(gateway)
    assert gateway.request("GET", "/", headers=browser | {"Host": "other.localhost"}).status == 403
    assert gateway.request("GET", "/r/app/", headers={"Cookie": browser["Cookie"]}).status == 401
    (token,) = [token for token in gateway.api("GET", "tokens")["tokens"] if token["subject"] == "ann"]
    gateway.cli("token", "revoke", token["id"])
    assert gateway.request("GET", "/", headers=browser).code == "token-revoked"


def test_other_sites_cannot_ride_on_a_share(world, gateway):
    origin = expose(world, gateway, "app")
    browser, _ = sign_in(gateway)

    def fetch(site, mode, destination):
        return {"Sec-Fetch-Site": site, "Sec-Fetch-Mode": mode, "Sec-Fetch-Dest": destination}

    for method, headers, status in [
        ("POST", fetch("cross-site", "navigate", "document"), 403),
        ("POST", fetch("same-site", "cors", "empty"), 403),
        ("GET", fetch("same-site", "no-cors", "script"), 403),
        ("GET", fetch("cross-site", "navigate", "iframe"), 403),
        ("POST", {"Origin": "null"}, 403),
        ("GET", {"Origin": "http://other.localhost", "Connection": "Upgrade", "Upgrade": "websocket"}, 403),
        ("GET", fetch("cross-site", "navigate", "document"), 200),
        ("POST", fetch("same-origin", "cors", "empty"), 200),
        ("POST", {"Origin": f"http://{browser['Host']}"}, 200),
    ]:
        assert gateway.request(method, "/", headers=browser | headers).status == status, (method, headers)
    assert len(origin.requests) == 3


def test_tokens_of_an_earlier_key_work_for_the_overlap(world, gateway):
    origin, old = expose(world, gateway, "app"), gateway.token("call:app")
    gateway.cli("token", "rotate-key", "--overlap", "1h")
    new = gateway.token("call:app")
    assert jwt.get_unverified_header(old)["kid"] != jwt.get_unverified_header(new)["kid"]
    gateway.stop()
    gateway.start().wait_for_service("app")
    assert [outcome(gateway, token) for token in [old, new]] == [200, 200]

    gateway.cli("token", "rotate-key", "--overlap", "1s")
    wait_for(lambda: [outcome(gateway, token) for token in [old, new]] == ["token-expired"] * 2, "the overlap to end")
    gateway.wait_for_service("app", "offline")
    world.agent(gateway, "--expose", f"app={origin.url}")
    assert outcome(gateway, gateway.token("call:app")) == 200


def test_status_warns_of_tokens_that_are_about_to_expire(gateway):
    for subject, ttl in [("soon", "2d"), ("later", "90d"), ("lasting", "never")]:
        gateway.token("call:app", subject=subject, ttl=ttl)
    (warning,) = gateway.api("GET", "status")["warnings"]
    assert "of soon expires" in warning and warning in gateway.cli("status").stdout


class Issuer:
    def __init__(self, world):
        self.keys, self.url = {}, world.origin(self.answer).url
        self.add_key("first")
        self.config = f"""
            [oidc.corp]
            issuer = "{self.url}"
            audience = "postern"
            rules = [{{ claim = "groups", value = "shop-*", allow = ["call:app"] }}]
        """

    def add_key(self, name):
        self.keys[name] = rsa.generate_private_key(65537, 2048)

    def answer(self, request):
        public = jwt.algorithms.RSAAlgorithm.to_jwk
        keys = [public(key.public_key(), as_dict=True) | {"kid": name} for name, key in self.keys.items()]
        documents = {"/.well-known/openid-configuration": {"jwks_uri": f"{self.url}/keys"}, "/keys": {"keys": keys}}
        return 200, json.dumps(documents[request.target]).encode()

    def claims(self, **changes):
        usual = {"iss": self.url, "aud": "postern", "sub": "ann", "exp": int(time.time()) + 600, "groups": ["shop-7"]}
        return {name: value for name, value in (usual | changes).items() if value is not None}

    def token(self, key="first", **changes):
        return jwt.encode(self.claims(**changes), self.keys[key], "RS256", {"kid": key})


def test_an_outside_issuers_claims_are_mapped_to_rights(world):
    issuer = Issuer(world)
    gateway = world.gateway(config=issuer.config)
    origin = expose(world, gateway, "app", "other")
    assert outcome(gateway, issuer.token()) == 200
    assert outcome(gateway, issuer.token(), "/r/other/") == "forbidden"
    assert outcome(gateway, issuer.token(groups=["office"])) == "forbidden"
    assert [(r.headers["Postern-Caller"], r.headers["Authorization"]) for r in origin.requests] == [("ann", None)]
    issuer.add_key("second")
    wait_for(lambda: outcome(gateway, issuer.token("second")) == 200, "the issuer's new key to be fetched")


def test_an_outside_token_must_be_sound_in_every_part(world):
    issuer = Issuer(world)
    gateway, stranger = world.gateway(config=issuer.config), world.origin()
    origin = expose(world, gateway, "app")
    tokens = {
        "audience": issuer.token(aud="another"),
        "issuer": issuer.token(iss=stranger.url),
        "expired": issuer.token(exp=int(time.time()) - 5),
        "endless": issuer.token(exp=None),
        "early": issuer.token(nbf=int(time.time()) + 300),
        "signature": jwt.encode(issuer.claims(), rsa.generate_private_key(65537, 2048), "RS256", {"kid": "first"}),
        "symmetric": jwt.encode(issuer.claims(), "s" * 32, "HS256", {"kid": "first"}),
        "unsigned": jwt.encode(issuer.claims(), None, "none", {"kid": "first"}),
    }
    statuses = {flaw: gateway.request("GET", "/r/app/", token=token).status for flaw, token in tokens.items()}
    assert statuses == dict.fromkeys(tokens, 401)
    assert origin.requests == stranger.requests == []


@pytest.fixture(params=["service", "token"])
def limit(request, gateway):
    """Puts limits on the service `app` or on a token, and returns the token to call with."""

    def apply(**limits):
        if request.param == "token":
            return gateway.token("call:app", **limits)
        gateway.api("PUT", "services/app", limits)
        return gateway.token("call:app")

    return apply


def test_calls_past_a_rate_limit_are_refused_for_a_while(world, gateway, limit):
    expose(world, gateway, "app")
    token = limit(rate=1)
    assert outcome(gateway, token) == 200
    refusal = wait_for(lambda: (r := gateway.request("GET", "/r/app/", token=token)).status != 200 and r, "a refusal")
    assert (refusal.status, refusal.code, "Retry-After" in refusal.headers) == (429, "rate-limited", True)
    wait_for(lambda: outcome(gateway, token) == 200, "the limit to ease")


@pytest.mark.parametrize("ending", ["answer", "hang-up"])
def test_a_concurrency_slot_is_held_until_its_call_ends(world, gateway, limit, ending):
    gate = Gate()
    expose(world, gateway, "app", handler=gate)
    token = limit(concurrency=1)
    with begin(gateway, "GET", "/r/app/hold", f"Authorization: Bearer {token}") as caller:
        assert gate.holding.wait(30)
        assert outcome(gateway, token) == "rate-limited"
        if ending == "answer":
            gate.opened.set()
            assert response_on(caller).read() == b"done"
    wait_for(lambda: outcome(gateway, token) == 200, "the slot to be freed")


def status_from(gateway, source, *lines):
    with begin(gateway, "GET", "/r/app/", *lines, source=source) as caller:
        return response_on(caller).status


def test_only_allowed_addresses_may_call_whatever_they_claim(world, gateway, limit):
    expose(world, gateway, "app")
    lines = [f"Authorization: Bearer {limit(allow_from=['127.0.1.0/24'])}", "X-Forwarded-For: 127.0.1.5"]
    assert [status_from(gateway, source, *lines) for source in ["127.0.1.5", "127.0.0.1"]] == [200, 403]


def test_forwarding_headers_are_believed_only_from_trusted_proxies(world):
    gateway, origin = world.gateway("--trusted-proxies", "127.0.0.2/32"), world.origin()
    publish(world, gateway, origin.url)
    lines = ["X-Forwarded-For: 192.0.2.1, 198.51.100.7", "X-Forwarded-Proto: https", "X-Forwarded-Host: gw.test"]
    for source in ["127.0.0.1", "127.0.0.2"]:
        assert status_from(gateway, source, *lines) == 200
    assert [[r.headers[f"X-Forwarded-{name}"] for name in ["For", "Proto", "Host"]] for r in origin.requests] == [
        ["127.0.0.1", "http", "127.0.0.1"],
        ["198.51.100.7, 127.0.0.2", "https", "gw.test"],
    ]
    # The proxy vouches only for the address that it saw, which is the last.
    for allowed, status in [("198.51.100.7", 200), ("192.0.2.1", 403), ("127.0.0.2", 403)]:
        gateway.api("PUT", "services/app", {"allow_from": [allowed]})
        assert status_from(gateway, "127.0.0.2", *lines) == status
