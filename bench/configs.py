"""Envoy configs, derived from the shipped files."""

import json
import os
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from scenarios import ROOT, Stack, Variant

Node = dict[str, Any]

KEY_VARIABLE = "IDEMPOTENCY_KEY"
SHIPPED = {"memory": "envoy.yaml", "redis-cluster": "redis-cluster.yaml"}


def envoy_config(stack: Stack, port: int, admin: int, service: int, redis: list[int]) -> Node:
    variant = _release() if stack.released else stack.variant
    config = _read(stack)
    ports = {10000: port, 9901: admin, 8080: service}
    ports |= dict(zip([6379], redis, strict=False)) | dict(enumerate(redis, start=7000))
    for node in list(_objects(config)):
        node.pop("access_log", None)
        if "port_value" in node:
            node.update(address="127.0.0.1", port_value=ports[node["port_value"]])
        if "vm_config" in node:
            node["vm_config"]["code"] = {"local": {"filename": str(variant.module)}}
        if "dynamic_module_config" in node:
            module = {"local": {"filename": str(variant.native_module)}}
            node["dynamic_module_config"]["module"] = module
        # A stall of the machine should cost a round its speed, and not end it.
        if node.get("connect_timeout") == "0.9s":
            node["connect_timeout"] = "9s"
        # Or the service's connections would all close between two turns.
        if node.get("idle_timeout") == "1s":
            node["idle_timeout"] = "60s"

    resources = config["static_resources"]
    manager = next(node for node in _objects(resources["listeners"][0]) if "http_filters" in node)
    if stack.native:
        _configure_native(stack, manager, redis[0])
    elif stack.layer == "filter":
        _configure_filter(stack, manager)
    else:
        del manager["http_filters"][:-1], resources["listeners"][1:], resources["clusters"][1:]
        # Only the filter needs this limit, which slows large responses.
        resources["clusters"][0].pop("per_connection_buffer_limit_bytes", None)
    return config


def _release() -> Variant:
    folder = Path(os.environ["RELEASE"])
    return Variant("", folder / "dist/idempotency.wasm", folder / "dist/libidempotency.so")


def _read(stack: Stack) -> Node:
    folder = (Path(os.environ["RELEASE"]) if stack.released else ROOT) / "envoy"
    name = "native.yaml" if stack.native else SHIPPED.get(stack.store, "redis.yaml")
    config: Node = yaml.safe_load((stack.variant.config or folder / name).read_text())
    if stack.released and not stack.native:
        # The release's example has another wiring than its `add` wrote.
        tunnel = yaml.safe_load((folder / "stores/tunnel.yaml").read_text())["static_resources"]
        for kind, parts in config["static_resources"].items():
            kept = [part for part in parts if part["name"] not in ("idempotency_store", "redis")]
            parts[:] = kept + tunnel[kind]
    return config


def _configure_native(stack: Stack, manager: Node, redis: int) -> None:
    config = manager["http_filters"][-2]["typed_config"]["filter_config"]
    store = {"redis": {"url": f"redis://127.0.0.1:{redis}", **_protection(stack)}}
    changes = {"store": store, "store_timeout": "10s", "guard": not stack.inline}
    config["value"] = json.dumps(json.loads(config["value"]) | changes)


def _configure_filter(stack: Stack, manager: Node) -> None:
    filters = manager["http_filters"]
    plugin = _plugin(filters[-2])
    settings = json.loads(plugin["configuration"]["value"]) | {"store_timeout": "10s"}
    if stack.store == "memory":
        # Room for a long round.
        settings["store"] = {"memory": {"max_size": "512MiB"}}
    else:
        settings["store"]["redis"] = (
            {"topology": "single"} | settings["store"]["redis"] | _protection(stack)
        )
    if stack.inline:
        settings["forward"] = None
    if stack.encrypted:
        settings["protection"] = {"mode": "encrypt", "keys": [{"id": "k1", "env": KEY_VARIABLE}]}
        plugin["vm_config"]["environment_variables"] = {"host_env_keys": [KEY_VARIABLE]}
    plugin["configuration"]["value"] = json.dumps(settings)

    if stack.reader:
        del plugin["allow_on_headers_stop_iteration"]
        reader = deepcopy(filters[-2])
        reader["name"] = _plugin(reader)["name"] = "idempotency_reader"
        _plugin(reader)["configuration"]["value"] = json.dumps({"role": "reader"})
        filters.insert(-2, reader)
    if stack.skip_unkeyed:
        skip = yaml.safe_load((ROOT / "envoy/routes/skip-unkeyed.yaml").read_text())
        manager["route_config"]["virtual_hosts"][0]["routes"][:0] = skip


def _protection(stack: Stack) -> Node:
    return {"replicas": 0, "journal": None, "accept_eviction": True} if stack.unprotected else {}


def _plugin(http_filter: Node) -> Node:
    return next(node for node in _objects(http_filter) if "vm_config" in node)


def _objects(value: object) -> Iterator[Node]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
