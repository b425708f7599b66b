"""Sends one scenario's requests. A wrong response or run count raises, so it is never a score."""

import select
import socket
import statistics
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from scenarios import BenchError, Scenario
from servers import PATIENCE, Servers, body_of


@dataclass
class Latency:
    p50_ms: float
    p99_ms: float


@dataclass
class _Exchange:
    due: float
    unsent: memoryview
    received: bytearray = field(default_factory=bytearray)


class Load:
    """Owns a new Envoy and new keys. Keys that are to be replayed are run once first."""

    def __init__(self, scenario: Scenario, servers: Servers, cleanup: ExitStack) -> None:
        self.scenario = scenario
        self.deployment = servers.deploy(scenario, cleanup)
        self.body_file = servers.body_file(scenario.size)
        self.body = body_of(scenario.size)
        self.replays = scenario.keys == "replay"
        self.key_count = 4 * scenario.connections if self.replays else 0
        self.head = self._new_head()
        with self._expect_runs(self.key_count):
            self._send([0.0] * self.key_count, connections=8, replayed=False)

    def failure(self, cause: str) -> BenchError:
        return BenchError(f"{self.scenario.label}: {cause}")

    def latency(self, seconds: int, rate: float) -> Latency:
        """At a fixed rate. Time counts from when a request was due, however late it was sent."""
        schedule = [number / rate for number in range(max(2, round(seconds * rate)))]
        delays = self.send(schedule, self.scenario.connections)
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        return Latency(cuts[49] * 1e3, cuts[98] * 1e3)

    def send(self, schedule: list[float], connections: int) -> list[float]:
        """Sends a request at each of these seconds from now, and returns their delays."""
        self.renew_keys()
        with self._expect_runs(0 if self.replays else len(schedule)):
            return self._send(schedule, connections, self.replays)

    def _send(self, schedule: list[float], connections: int, replayed: bool) -> list[float]:
        delays: list[float] = []
        with ExitStack() as cleanup:
            idle = [cleanup.enter_context(self._connect()) for _ in range(connections)]
            busy: dict[socket.socket, _Exchange] = {}
            # Envoy gets a moment to accept the connections.
            start, sent = time.perf_counter() + 0.02, 0
            while len(delays) < len(schedule):
                now = time.perf_counter() - start
                if now > schedule[-1] + PATIENCE:
                    raise self.failure(f"{len(busy)} requests were never answered")
                wait = schedule[sent] - now if idle and sent < len(schedule) else 1
                if wait <= 0:
                    busy[idle.pop()] = _Exchange(schedule[sent], memoryview(self._request(sent)))
                    sent += 1
                # Unlike epoll, select takes a timeout finer than a millisecond.
                unsent = [client for client, exchange in busy.items() if exchange.unsent]
                readable, writable, _ = select.select(list(busy), unsent, [], max(wait, 0))
                for client in writable:
                    exchange = busy[client]
                    exchange.unsent = exchange.unsent[client.send(exchange.unsent) :]
                for client in readable:
                    if self._receive(client, busy[client].received, replayed):
                        delays.append(time.perf_counter() - start - busy.pop(client).due)
                        idle.append(client)
        return delays

    def _receive(self, client: socket.socket, received: bytearray, replayed: bool) -> bool:
        """Whether the response is complete."""
        chunk = client.recv(256 * 1024)
        if not chunk:
            raise self.failure("Envoy closed a connection")
        received += chunk
        body_start = received.find(b"\r\n\r\n") + 4
        if body_start < 4:
            return False
        head = received[:body_start]
        is_replay = b"\r\nidempotent-replayed: true\r\n" in head
        if head.startswith(b"HTTP/1.1 201 ") and is_replay == replayed:
            if len(received) < body_start + len(self.body):
                return False
            if received[body_start:] == self.body:
                return True
        raise self.failure(f"a wrong response: {bytes(received[:500])!r}")

    def _connect(self) -> socket.socket:
        client = socket.create_connection(("127.0.0.1", self.deployment.envoy.port))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setblocking(False)
        return client

    def _new_head(self) -> str:
        """A request up to its key's number. An unkeyed one is as long, and as costly to send."""
        header = "Some-Other-Name" if self.scenario.keys == "unkeyed" else "Idempotency-Key"
        return (
            f"POST /pay/{len(self.body)} HTTP/1.1\r\nHost: shop.example\r\n"
            f"Authorization: Bearer benchmark\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(self.body)}\r\n{header}: {str(uuid.uuid4())[:24]}"
        )

    def renew_keys(self) -> None:
        if not self.replays:
            self.head = self._new_head()

    def _request(self, number: int) -> bytes:
        key = number % self.key_count if self.replays else number
        return f"{self.head}{key:012}\r\n\r\n".encode() + self.body

    @contextmanager
    def _expect_runs(self, expected: int) -> Iterator[None]:
        before = self.deployment.upstream.runs()
        yield
        runs = self.deployment.upstream.runs() - before
        if runs != expected:
            raise self.failure(f"the service ran {runs} times, not {expected}")
