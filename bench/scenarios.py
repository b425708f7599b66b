"""What is measured. Each scenario differs from the base case, `fresh`, in one thing."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parent.parent
KIB, MIB = 1024, 1024 * 1024

Service = Literal["nginx", "fastify", "fastapi"]
Store = Literal["memory", "redis", "redis-cluster", "full-redis"]
Keys = Literal["fresh", "replay", "unkeyed"]
LOADS: dict[Keys, str] = {"fresh": "fresh key", "replay": "replay", "unkeyed": "no key"}


class BenchError(Exception):
    """A fault to report without a traceback."""


@dataclass(frozen=True)
class Variant:
    """A module, and perhaps a config that stands in for envoy/redis.yaml."""

    name: str = ""
    module: Path = ROOT / "dist/idempotency.wasm"
    native_module: Path = ROOT / "dist/libidempotency.so"
    config: Path | None = None

    @staticmethod
    def parse(text: str) -> "Variant":
        variant = Variant(name=text)
        for part in text.split("+"):
            path = Path(part).resolve()
            if not path.is_file() or path.suffix not in (".wasm", ".so", ".yaml"):
                raise BenchError(f"COMPARE: {part} is not a .wasm, .so or .yaml file")
            if path.suffix == ".wasm":
                variant = replace(variant, module=path)
            elif path.suffix == ".so":
                variant = replace(variant, native_module=path)
            else:
                variant = replace(variant, config=path)
        return variant


@dataclass(frozen=True)
class Stack:
    """One Envoy, and what stands behind it."""

    layer: Literal["none", "filter", "peer"] = "filter"
    service: Service = "nginx"
    store: Store = "redis"
    workers: int = 1
    native: bool = False
    # The last release's module, wired as its own `idemctl add` did.
    released: bool = False
    inline: bool = False
    encrypted: bool = False
    reader: bool = False
    skip_unkeyed: bool = False
    has_replica: bool = False
    # No confirming, no journal and no watch for evictions.
    unprotected: bool = False
    # Added to each round trip to the primary, and from it to its replica.
    distance_ms: int = 0
    variant: Variant = Variant()


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    stack: Stack = Stack()
    keys: Keys = "fresh"
    # The scenario that this one's throughput is a share of, and the least share wanted.
    baseline: str | None = "plain"
    target: float | None = None
    # The least throughput wanted, as a share of the same scenario's on the last release.
    gain: float | None = None
    size: int = KIB
    http2: bool = False

    @property
    def connections(self) -> int:
        # 64 bodies of 1 MiB, each held several times, would measure memory_budget.
        return 16 if self.size == MIB else 64

    def rate(self, base_rate: int) -> float:
        if self.stack.service == "fastapi":
            # The full rate is near what its middleware can serve, and would measure a queue.
            return base_rate / 2
        return base_rate / {64 * KIB: 5, MIB: 25}.get(self.size, 1)

    def on_the_release(self) -> "Scenario":
        return replace(
            self,
            name=f"released-{self.name}",
            title=f"{self.title}, last release",
            stack=replace(self.stack, released=True),
            target=None,
            gain=None,
        )

    @property
    def label(self) -> str:
        return f"{self.name} {self.stack.variant.name}".strip()


def _pair(
    name: str, title: str, stack: Stack, baseline: str = "plain", size: int = KIB
) -> list[Scenario]:
    return [
        Scenario(f"fresh-{name}", f"Fresh key, {title}", stack, "fresh", baseline, size=size),
        Scenario(f"replay-{name}", f"Replay, {title}", stack, "replay", baseline, size=size),
    ]


def _with_own_baseline(name: str, title: str, stack: Stack, size: int = KIB) -> list[Scenario]:
    plain = replace(stack, layer="none")
    return [
        Scenario(f"plain-{name}", f"No filter, {title}", plain, baseline=None, size=size),
        *_pair(name, title, stack, f"plain-{name}", size),
    ]


def _confirmed(name: str, title: str, stack: Stack, target: float | None = None) -> list[Scenario]:
    """The same servers, with a replica: without confirming and the journal, and with them."""
    confirmed = replace(stack, has_replica=True)
    without = replace(confirmed, unprotected=True)
    return [
        Scenario(
            f"unconfirmed{name}",
            f"Fresh key, no confirming or journal{title}",
            without,
            baseline=None,
        ),
        Scenario(
            f"replicas{name}",
            f"Fresh key, beside a replica{title}",
            confirmed,
            baseline=f"unconfirmed{name}",
            target=target,
        ),
    ]


def _duel(
    service: Service, app: str, peer: str, targets: dict[Keys, list[float]]
) -> list[Scenario]:
    """`targets` are for Wasm and for native."""
    scenarios = []
    for keys, (wasm, native) in targets.items():
        rival, name, load = f"{keys}-{peer}", f"{keys}-{service}", f"{LOADS[keys]}, {app}"
        ours = Stack("filter", service)
        scenarios += [
            Scenario(rival, f"{load} with {peer}", Stack("peer", service), keys, None),
            Scenario(name, f"Wasm: {load}", ours, keys, rival, wasm),
            Scenario(
                f"native-{name}", f"Native: {load}", replace(ours, native=True), keys, rival, native
            ),
        ]
    return scenarios


def _headline(
    module: str, keys: Keys, size: int, target: float, gain: float | None
) -> list[Scenario]:
    """With its twin on the last release."""
    prefix = "native-" if module == "Native" else ""
    suffix, more = ("-64k", ", 64 KiB") if size > KIB else ("", "")
    name, title = f"{prefix}{keys}{suffix}", f"{module}: {LOADS[keys]}{more}"
    stack = Stack(native=bool(prefix))
    scenario = Scenario(name, title, stack, keys, f"plain{suffix}", target, gain, size)
    return [scenario, scenario.on_the_release()]


def _growth(prefix: str, module: str, stack: Stack) -> list[Scenario]:
    """Each is a share of one worker on one Redis."""
    one, title = f"{prefix}fresh", f"{module}: fresh key"
    return [
        Scenario(
            f"{one}-2workers", f"{title}, two workers", replace(stack, workers=2), baseline=one
        ),
        Scenario(
            f"{one}-3shards",
            f"{title}, three shards",
            replace(stack, store="redis-cluster"),
            baseline=one,
        ),
    ]


ALL = [
    Scenario("plain", "No filter", Stack("none"), baseline=None),
    *_headline("Native", "fresh", KIB, 0.75, 1.2),
    *_headline("Native", "replay", KIB, 2.0, 1.05),
    *_headline("Native", "unkeyed", KIB, 0.95, 1.04),
    *_headline("Wasm", "fresh", KIB, 0.38, 1.1),
    *_headline("Wasm", "replay", KIB, 0.95, 1.05),
    *_headline("Wasm", "unkeyed", KIB, 0.90, 1.15),
    Scenario("plain-64k", "No filter, 64 KiB", Stack("none"), baseline=None, size=64 * KIB),
    *_headline("Native", "fresh", 64 * KIB, 0.50, 1.25),
    *_headline("Native", "replay", 64 * KIB, 0.95, None),
    *_headline("Wasm", "fresh", 64 * KIB, 0.22, 1.35),
    *_headline("Wasm", "replay", 64 * KIB, 0.45, 1.5),
    *_duel("fastify", "Fastify", "node-idempotency", {"fresh": [0.6, 1.15], "replay": [1.6, 2.5]}),
    *_duel("fastapi", "FastAPI", "fastapi-alcazaba", {"fresh": [4, 4], "replay": [4, 5]}),
    Scenario("plain-2workers", "No filter, two workers", Stack("none", workers=2)),
    *_growth("native-", "Native", Stack(native=True)),
    *_growth("", "Wasm", Stack()),
    Scenario(
        "million",
        "Fresh key, a million records stored",
        Stack(store="full-redis"),
        baseline="fresh",
        target=0.9,
    ),
    Scenario("inline", "Fresh key, inline", Stack(inline=True), target=0.5),
    Scenario("native-inline", "Native: fresh key, no guard", Stack(native=True, inline=True)),
    Scenario(
        "skipped",
        "No key, filter skipped by a route",
        Stack(skip_unkeyed=True),
        "unkeyed",
        target=0.95,
    ),
    *_pair("memory", "memory store", Stack(store="memory")),
    *_confirmed("", "", Stack(), 0.95),
    *_confirmed("-native", ", native", Stack(native=True), 0.95),
    *_confirmed("-cluster", ", Redis Cluster", Stack(store="redis-cluster"), 0.95),
    *_confirmed("-1ms", ", Redis 1 ms away", Stack(distance_ms=1)),
    *_confirmed("-5ms", ", Redis 5 ms away", Stack(distance_ms=5)),
    *_pair("encrypted", "encrypted", Stack(encrypted=True)),
    *_pair("reader", "with a reader, as on Istio", Stack(reader=True)),
    Scenario("unkeyed-reader", "No key, with a reader", Stack(reader=True), "unkeyed"),
    *_with_own_baseline("1m", "1 MiB, 16 connections", Stack(), MIB),
    *[replace(it, http2=True) for it in _with_own_baseline("http2", "HTTP/2", Stack())],
    *[
        Scenario(
            f"native-{keys}-http2",
            f"Native: {load}, HTTP/2",
            Stack(native=True),
            keys,
            "plain-http2",
            http2=True,
        )
        for keys, load in LOADS.items()
    ],
]

# Not a load: it counts round trips and bytes.
COSTS = "costs"


def is_main(scenario: Scenario) -> bool:
    """The defaults, beside plain Envoy or a peer."""
    defaults = Stack(service=scenario.stack.service, native=scenario.stack.native)
    return bool(scenario.target) and replace(scenario.stack, variant=Variant()) == defaults


def select(patterns: list[str]) -> set[str]:
    """The names that `patterns` match, with the baselines that they need."""
    names = [scenario.name for scenario in ALL] + [COSTS]
    groups = {
        "all": names,
        "main": [it.name for it in ALL if is_main(it)],
        "targets": [it.name for it in ALL if it.target] + [COSTS],
    }
    chosen: set[str] = set()
    for pattern in patterns:
        matched = groups.get(pattern) or [name for name in names if fnmatchcase(name, pattern)]
        if not matched:
            known = " ".join([*groups, *names])
            raise BenchError(f"SCENARIOS: nothing matches {pattern}. Choose from: {known}")
        chosen.update(matched)
        if pattern in groups:
            chosen.update({f"released-{name}" for name in matched} & set(names))
    for scenario in reversed(ALL):
        if scenario.name in chosen and scenario.baseline:
            chosen.add(scenario.baseline)
    return chosen


def family(scenario: Scenario) -> str:
    """The name at the end of its chain of baselines. A family is measured together."""
    baseline = next((it for it in ALL if it.name == scenario.baseline), None)
    return family(baseline) if baseline else scenario.name


def expand(names: set[str], variants: list[Variant]) -> list[Scenario]:
    """Each chosen scenario that has the filter, once for each variant."""
    scenarios = []
    for scenario in (it for it in ALL if it.name in names):
        if scenario.stack.layer != "filter" or scenario.stack.released:
            scenarios.append(scenario)
            continue
        stack = scenario.stack
        on_one_redis = stack.store in ("redis", "full-redis") and not stack.has_replica
        scenarios += [
            replace(scenario, stack=replace(stack, variant=variant))
            for variant in variants
            if on_one_redis or not variant.config
        ]
    return scenarios
