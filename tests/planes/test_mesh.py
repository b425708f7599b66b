"""What `idemctl add` prints, under real Istio. The tests build on each other, in order."""

import json
import re
import time
import unittest
from functools import cache, partial

import ambient
import cluster
import mesh
import world
import yaml
from cluster import apply, get, kubectl
from mesh import Pod
from world import Door, add, eventually, fresh, resources, runs, token, try_add

PEER = {"property": ["connection", "uri_san_peer_certificate"]}
SETTINGS = "/config_dump?resource=ecds_filters"
GATEWAYS = "gateways.gateway.networking.k8s.io"
OURS = "envoyfilter,wasmplugin"
POLICIES = f"""
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {{name: public, namespace: shop}}
spec:
  hosts: ["*"]
  gateways: [public]
  http:
  - route: [{{destination: {{host: orders, port: {{number: 80}}}}}}]
    retries: {{attempts: 2, retryOn: 5xx}}
    corsPolicy:
      allowOrigins: [{{exact: "{world.SITE}"}}]
      allowHeaders: [authorization]
---
apiVersion: security.istio.io/v1
kind: RequestAuthentication
metadata: {{name: users, namespace: istio-system}}
spec:
  selector: {{matchLabels: {{istio: ingressgateway}}}}
  jwtRules:
  - issuer: id.test
    jwks: '{world.JWKS}'
    outputClaimToHeaders: [{{header: x-user, claim: sub}}]
---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {{name: strict, namespace: shop}}
spec: {{mtls: {{mode: STRICT}}}}
"""
DENIAL = """
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: not-eve, namespace: istio-system}
spec:
  selector: {matchLabels: {istio: ingressgateway}}
  action: DENY
  rules: [{from: [{source: {requestPrincipals: [id.test/eve]}}]}]
"""


def remove(namespace, door):
    """In the order that the docs give."""
    kubectl("delete", "-n", namespace, OURS, "-l", "idempotency-part=filter")
    eventually(
        "the filter to go",
        lambda: door.send(fresh()).status == 201 and not door.replays(),
    )


@cache
def start_cluster():
    world.begin()
    cluster.start_api_server(mesh.CRDS, ["istio-system", "shop"])
    mesh.start_registry()


class Case(world.Case):
    def assert_passes_check(self, pod):
        self.assertEqual(self.errors_in("127.0.0.1:15000", pod.prefix), [])


class Mesh(Case):
    @classmethod
    def setUpClass(cls):
        start_cluster()
        kubectl("label", "namespace", "shop", "istio-injection=enabled")
        istiod = mesh.start_istiod()
        cls.addClassCleanup(lambda: (istiod.kill(), istiod.wait()))
        for name in ["sidecar", "istio-gateway", "gateway-api"]:
            apply(resources(name))
        apply(POLICIES)
        allowed = {"spec": {"allowedListeners": {"namespaces": {"from": "Same"}}}}
        kubectl(
            "patch",
            "-n",
            "shop",
            GATEWAYS,
            "edge",
            "--type=merge",
            "-p",
            json.dumps(allowed),
        )
        apply(world.listener_set({"name": "orders", "port": 80}, 443))
        apply([world.tls_secret(), *world.edge_routes({"name": "orders", "port": 80})])
        cls.orders = Pod("shop", "orders", {"app": "orders"}, "sidecar")
        cls.orders.serve("orders", {"http": 8080})
        world.service(8080, cls.orders.prefix)
        cls.ingress = Pod(
            "istio-system", "ingress", {"istio": "ingressgateway"}, "router"
        )
        cls.ingress.serve("istio-ingressgateway", {"http2": 8080})
        labels = {"gateway.networking.k8s.io/gateway-name": "edge"}
        cls.edge = Pod("shop", "edge-istio", labels, "router")
        cls.edge.serve("edge-istio", {"http": 80, "https": 443})
        cls.web = Pod("shop", "web", {"app": "web"}, "sidecar")

        cls.public = Door("http://shop.test:8080", cls.ingress.address)
        cls.plain = Door("http://www.test", cls.edge.address)
        cls.www = Door("https://www.test/api", cls.edge.address)
        cls.partners = Door("https://a.partners.test/api", cls.edge.address)
        cls.team = Door("https://pay.test", cls.edge.address)
        address = yaml.safe_load(get("-n", "shop", "service/orders"))["spec"][
            "clusterIP"
        ]
        cls.inside = Door("http://orders.shop", address, cls.web.prefix)
        for door in [cls.public, cls.www, cls.partners, cls.team, cls.inside]:
            eventually(door.url, lambda door=door: door.send(fresh()).status == 201)

    def ingress_resources(self):
        gateway = get("-n", "shop", "gateways.networking.istio.io,virtualservice")
        return f"{gateway}---\n{get('-n', 'istio-system', f'service,{OURS}')}"

    def sidecar_resources(self):
        return get("-n", "shop", f"namespace,deployment,service,{OURS}")

    def test_1_an_istio_gateway_with_an_image(self):
        url = f"http://{self.ingress.address}:8080"
        self.assertFalse(self.verify(url))
        self.assertIn("allow-headers: authorization\n", self.public.preflight())
        apply(add(self.ingress_resources(), module=mesh.IMAGE))
        eventually("a replay", lambda: self.verify(url))
        self.assert_passes_check(self.ingress)
        self.assertIn("authorization,idempotency-key", self.public.preflight())
        self.assert_protects(self.public)
        ann, again, bob = (
            self.public.giving(token(it)) for it in ["ann", "ann", "bob"]
        )
        self.assert_keeps_apart(ann, again, bob)

        name = fresh()
        self.assertEqual(
            (ann.send(name, query="status=500").status, runs(name)), (500, 1)
        )
        eve, name = self.public.giving(token("eve")), fresh()
        self.assertEqual(eve.send(name).status, 201)
        apply(DENIAL)
        eventually("the denial of a replay", lambda: eve.send(name).status == 403)

    def test_2_new_settings_and_a_new_module_cut_nothing(self):
        def change(settings, module, status):
            apply(add(self.ingress_resources(), settings, module))
            eventually(
                "the settings",
                lambda: self.public.send(fresh(), key=False).status == status,
            )
            time.sleep(3)

        for settings, module, status in [
            ({"require_key": True}, mesh.IMAGE, 400),
            ({}, world.WASM, 201),
        ]:
            name = self.assert_cuts_nothing(
                self.public, partial(change, settings, module, status)
            )
            self.assertTrue(self.public.settled(name, query="hold").is_replay)

    def test_3_check_finds_a_wrong_route_table(self):
        right = add(self.ingress_resources())
        apply(
            right.replace("route_config_name: http.8080", "route_config_name: http.80")
        )

        def codes():
            return [
                it["code"]
                for it in self.errors_in("127.0.0.1:15000", self.ingress.prefix)
            ]

        eventually("the finding", lambda: "origin-routes-differ" in codes())
        apply(right)
        eventually("no finding", lambda: not codes())

    def test_4_removal_cuts_nothing(self):
        self.assert_cuts_nothing(
            self.public, lambda: remove("istio-system", self.public)
        )
        self.assert_cuts_nothing(
            self.public,
            lambda: kubectl(
                "delete", "-n", "istio-system", OURS, "-l", "idempotency-part=wiring"
            ),
        )

    def test_5_a_gateway_of_the_gateway_api_with_both_modules(self):
        without_sets = try_add(get("-n", "shop", f"{GATEWAYS},service"))
        self.assertIn("lacks a ListenerSet", without_sets.stderr)
        for module in [world.WASM, world.NATIVE]:
            given = get("-n", "shop", f"{GATEWAYS},service,httproute,listenerset")
            apply(added := add(given, module=module))
            self.assertNotRegex(added, r"(?i)number: 80\b")
            for door in [self.www, self.partners, self.team]:
                eventually("a replay", door.replays)
            eventually(
                "the listeners",
                lambda: "warming_state" not in self.edge.admin("/config_dump"),
            )
            self.assert_passes_check(self.edge)
            self.assert_protects(self.www)
            self.assert_protects(self.team)
            self.assert_each_listener_keeps_its_routes(
                self.plain, self.www, self.partners
            )
            kubectl("delete", "-f", "-", stdin=added)
            eventually(
                "the filter to go",
                lambda: self.www.send(fresh()).status == 201 and not self.www.replays(),
            )

    def test_6_a_released_manifest_keeps_its_records_through_an_upgrade(self):
        released = world.run(
            "git", "-C", world.ROOT, "show", "61393d4:envoy/istio/sidecar.yaml"
        ).stdout
        apply(
            released.replace(
                "oci://registry.example.com/envoy-idempotency:0.1.0", mesh.IMAGE
            )
        )
        door = self.inside.giving("Authorization: ann")
        eventually("a replay", door.replays)
        first = door.send(name := fresh())
        claims = [{"jwt_claim": "iss"}, {"jwt_claim": "sub"}]
        settings = {"caller": [PEER, *claims, {"header": "x-user"}], "max_wait": "7s"}

        def upgrade():
            store = ("--redis", "redis.redis.svc.cluster.local:6379")
            apply(add(self.sidecar_resources(), settings, store=store))
            eventually(
                "the upgrade", lambda: "max_wait" in self.orders.admin("/config_dump")
            )
            time.sleep(3)

        held = self.assert_cuts_nothing(door, upgrade)
        self.assertTrue(door.settled(held, query="hold").is_replay)
        self.assertEqual(door.send(name).body, first.body)

    def test_7_a_sidecar_tells_workloads_and_users_apart(self):
        apply(add(self.sidecar_resources(), {"caller": [PEER, {"header": "x-user"}]}))
        eventually(
            "the caller",
            lambda: (
                "x-user" in (now := self.orders.admin(SETTINGS))
                and "jwt_claim" not in now
            ),
        )
        eventually(
            "a replay",
            lambda: self.verify(
                f"http://{self.inside.address}", prefix=self.web.prefix
            ),
        )
        self.assert_passes_check(self.orders)
        self.assert_protects(self.inside)
        as_ann = self.inside.giving("x-user: ann")
        self.assert_keeps_apart(as_ann, as_ann, self.inside.giving("x-user: bob"))

        # A connection from before the filter came is drained, and until then lacks it.
        eventually("a replay", self.public.giving(token("ann")).replays)
        # The gateway verifies and strips the token, and names its subject in x-user.
        ann, again, bob = (
            self.public.giving(token(it)) for it in ["ann", "ann", "bob"]
        )
        self.assert_keeps_apart(ann, again, bob)
        self.assert_keeps_apart(ann, again, as_ann)
        for forger in [(token("bob"), "x-user: ann"), ("x-user: ann",)]:
            self.assert_keeps_apart(ann, again, self.public.giving(*forger))

        # With no `caller`, another workload is refused, and not given this one's response.
        apply(add(self.sidecar_resources(), {"max_wait": "8765ms"}))
        eventually("the default", lambda: "8765ms" in self.orders.admin(SETTINGS))
        eventually("a replay", lambda: self.inside.replays() and self.public.replays())
        name = fresh()
        first, other = (door.send(name) for door in [self.inside, self.public])
        self.assertEqual((first.status, other.status, runs(name)), (201, 422, 1))

    def test_8_a_gateway_in_front_of_a_sidecar(self):
        apply(add(self.ingress_resources()))

        def is_stored_at_the_gateway():
            self.public.send(fresh())
            return "idempotency.stored: 0" not in self.ingress.admin("/stats")

        world.run(
            *self.ingress.prefix,
            "curl",
            "-qsX",
            "POST",
            "localhost:15000/reset_counters",
        )
        eventually("the gateway's filter", is_stored_at_the_gateway)
        self.assert_protects(self.public.giving(token("ann")))

    def test_9_the_native_module_on_a_sidecar(self):
        for namespace in ["shop", "istio-system"]:
            kubectl("delete", "-n", namespace, OURS, "--all")
        eventually(
            "the filter to go",
            lambda: (
                self.inside.send(fresh()).status == 201 and not self.inside.replays()
            ),
        )
        apply(add(self.sidecar_resources(), {"caller": [PEER]}, world.NATIVE))
        eventually("a replay", lambda: self.inside.replays() and self.public.replays())
        self.assert_passes_check(self.orders)
        self.assert_protects(self.inside)
        self.assert_keeps_apart(self.inside, self.inside, self.public)
        self.assertRegex(self.orders.admin("/stats"), r"idempotency\.stored: [1-9]")

    def test_9b_the_annotation_that_add_gives_names_the_native_metrics(self):
        added = try_add(self.sidecar_resources(), module=world.NATIVE)
        config = re.search(r"proxy.istio.io/config: (.*)", added.stderr)[1]
        pod = Pod("shop", "orders-2", {"app": "orders"}, "sidecar", json.loads(config))
        pod.serve("orders", {"http": 8080})
        world.service(8080, pod.prefix)

        def is_counted():
            self.inside.send(fresh())
            metrics = pod.admin("/stats/prometheus")
            return re.search(r"(?m)^idempotency_stored\S* [1-9]", metrics)

        eventually("the metric", is_counted)


class Waypoint(Case):
    """Ambient mode has an istiod of its own, since stock Envoy can be no sidecar under it."""

    def test_a_workload_is_protected_at_its_waypoint_or_refused(self):
        start_cluster()
        mesh.start_istiod(is_ambient=True)
        kubectl("create", "namespace", "ambient")
        kubectl("label", "namespace", "ambient", "istio.io/dataplane-mode=ambient")
        apply(resources("sidecar").replace("namespace: shop", "namespace: ambient"))

        def given():
            return get(
                "-n", "ambient", f"namespace,deployment,service,{GATEWAYS},{OURS}"
            )

        def assert_refused(reason):
            refusal = try_add(given())
            self.assertEqual((refusal.returncode, refusal.stdout), (1, ""))
            self.assertIn(reason, refusal.stderr)

        assert_refused("has no waypoint")
        waypoint, ann, bob = ambient.start_waypoint()
        assert_refused("give --native or --inline")
        redis = ("--redis", "redis.test:6379")
        for module, options in [
            (world.NATIVE, redis),
            (mesh.IMAGE, (*redis, "--inline")),
        ]:
            eventually(
                "a run", lambda: ann.send(fresh()).status == 201 and not ann.replays()
            )
            apply(added := add(given(), module=module, store=options))
            eventually("a replay", ann.replays)
            self.assert_passes_check(waypoint)
            first = ann.send(name := fresh(), size=100_000)
            self.assertEqual(ann.send(name, size=100_000).body, first.body)
            # Another workload is refused, even if it names the first in the filter's header.
            for other in [
                bob,
                bob.giving(f"x-peer-principal: {ambient.identity('ann')}"),
            ]:
                answer = other.send(name, size=100_000)
                self.assertEqual(
                    (answer.document["code"], runs(name)), ("caller-mismatch", 1)
                )
            kubectl("delete", "-f", "-", stdin=added)


if __name__ == "__main__":
    unittest.main(verbosity=2, failfast=True)
