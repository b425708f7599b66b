"""Throughput of scenarios that are to be compared, measured in turns.

A shared machine's speed can halve from one second to the next. So all the loads run at once, and
each one's Envoy and service are frozen except during its turns, which are short.
"""

import os
import random
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass

from load import Load
from scenarios import ROOT
from servers import PATIENCE, cpu_seconds

TURN_SECONDS = 0.2


@dataclass
class Throughput:
    per_second: float
    envoy_cpu_us: float
    redis_cpu_us: float
    total_cpu_us: float


def measure(loads: list[Load], seconds: float) -> list[Throughput]:
    """Gives each load this long, as fast as wrk's connections are answered."""
    with ExitStack() as cleanup:
        runners = [_Runner(load, cleanup) for load in loads]
        # Time for wrk to connect.
        time.sleep(0.2)
        for _ in range(max(1, round(seconds / TURN_SECONDS))):
            # In any fixed order, some scenarios would always find the caches warmer.
            for runner in random.sample(runners, len(runners)):
                runner.take_turn()
        return [runner.finish() for runner in runners]


class _Runner:
    def __init__(self, load: Load, cleanup: ExitStack) -> None:
        self.load, deployment = load, load.deployment
        self.runs_before = deployment.upstream.runs()
        self.own = [deployment.envoy.process, deployment.upstream.server.process]
        cleanup.callback(self._signal, signal.SIGCONT)
        self._signal(signal.SIGSTOP)

        load.renew_keys()
        port, connections = deployment.envoy.port, load.scenario.connections
        if load.scenario.http2:
            command = [os.environ["HTTP2_LOAD"], str(port), str(connections)]
        else:
            command = ["wrk", "-t1", f"-c{connections}", "-d1h", f"--timeout={PATIENCE}s"]
            command += ["-s", str(ROOT / "bench/wrk.lua"), f"http://127.0.0.1:{port}", "--"]
        command += [load.head, str(load.body_file), str(load.key_count)]
        pipe = subprocess.PIPE
        self.wrk = cleanup.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
        )
        cleanup.callback(self.wrk.kill)
        self.processes = [*self.own, self.wrk, *(store.process for store in deployment.stores)]
        self.seconds = 0.0
        self.cpu = [0.0] * len(self.processes)

    def take_turn(self) -> None:
        before = [cpu_seconds(process) for process in self.processes]
        start = time.perf_counter()
        self._signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self._signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start
        for index, process in enumerate(self.processes):
            self.cpu[index] += cpu_seconds(process) - before[index]

    def finish(self) -> Throughput:
        # Envoy stays frozen until wrk has gone, so only what was answered in its turns counts.
        if not self.load.scenario.http2:
            self.wrk.send_signal(signal.SIGINT)
        output = self.wrk.communicate(timeout=PATIENCE)[0].decode(errors="replace")
        self._signal(signal.SIGCONT)
        if "RESULT " not in output:
            raise self.load.failure(f"wrk failed: {output}")
        *numbers, example = output.partition("RESULT ")[2].split(" ", 3)
        answered, broken, wrong = map(int, numbers)
        self._wait_until_idle()
        if broken or wrong or not answered:
            raise self.load.failure(
                f"{answered} responses, {wrong} wrong, {broken} socket errors: {example.strip()}"
            )

        # wrk leaves with one request unanswered on each connection.
        runs = self.load.deployment.upstream.runs() - self.runs_before
        unanswered = self.load.scenario.connections
        least, most = (0, 0) if self.load.replays else (answered, answered + unanswered)
        if not least <= runs <= most:
            raise self.load.failure(f"the service ran {runs} times for {answered} responses")
        each = 1e6 / answered
        envoy, _service, _wrk, *stores = (seconds * each for seconds in self.cpu)
        return Throughput(answered / self.seconds, envoy, sum(stores), sum(self.cpu) * each)

    def _signal(self, number: int) -> None:
        for process in self.own:
            process.send_signal(number)

    def _wait_until_idle(self) -> None:
        """Lets the requests that wrk left behind end, so that they count in nothing later."""
        deployment = self.load.deployment
        gauges = ["http.public.downstream_cx_active", ".*custom.idempotency.in_flight"]
        deployment.envoy.wait_until(lambda: not any(map(deployment.stat, gauges)))
        earlier, runs = -1, deployment.upstream.runs()
        while runs != earlier:
            time.sleep(0.05)
            earlier, runs = runs, deployment.upstream.runs()
