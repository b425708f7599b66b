"""Runs the benchmark. `make bench` starts it, and bench/README.md explains the settings."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import chart
import costs
import report
import throughput
from load import Load
from report import Result
from scenarios import COSTS, BenchError, Stack, Variant, expand, family, select
from servers import Servers, locate

# For the JIT compilers of Node and Envoy.
FIRST_WARM_UP_SECONDS = 2
# In less, the first requests of 1 MiB may all be unanswered, which fails the run.
WARM_UP_SECONDS = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=str.split, required=True)
    parser.add_argument("--compare", type=str.split, required=True)
    for number in ("--rounds", "--duration", "--rate"):
        parser.add_argument(number, type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not options.scenarios or min(options.rounds, options.duration) < 1 or options.rate < 0:
        raise BenchError("give SCENARIOS, ROUNDS and DURATION of 1 or more, and RATE of 0 or more")
    return options


def play(
    results: list[Result], warm_up: float, servers: Servers, options: argparse.Namespace
) -> None:
    """One round of one family. Its Envoys are new, since like processes differ by a few percent."""
    servers.empty_stores()
    with ExitStack() as cleanup:
        loads = [Load(result.scenario, servers, cleanup) for result in results]
        # The first key on an empty Redis waits for a pause to end.
        for load in loads:
            load.send([0.0], connections=1)
        throughput.measure(loads, warm_up)
        measured = throughput.measure(loads, options.duration)
        for result, load, figures in zip(results, loads, measured, strict=True):
            result.throughputs.append(figures)
            if options.rate and not load.scenario.http2:
                seconds = max(1, options.duration // 2)
                result.latencies.append(load.latency(seconds, load.scenario.rate(options.rate)))
            print(f"  {load.scenario.label}: {figures.per_second:,.0f}/s", file=sys.stderr)


def play_rounds(results: list[Result], servers: Servers, options: argparse.Namespace) -> None:
    families: dict[str, list[Result]] = {}
    for result in results:
        families.setdefault(family(result.scenario), []).append(result)
        if result.scenario.stack.store == "full-redis":
            with ExitStack() as cleanup:
                costs.fill_with_a_million(result.scenario.stack, servers, cleanup)
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        warm_up = WARM_UP_SECONDS if number else min(FIRST_WARM_UP_SECONDS, options.duration)
        for members in families.values():
            play(members, warm_up, servers, options)


def conditions(options: argparse.Namespace) -> str:
    def version(*command: str) -> str:
        output = subprocess.run(command, capture_output=True, text=True, check=True)
        return str(re.findall(r"\d+\.\d+\.\d+", output.stdout + output.stderr)[0])

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    slower = "1/2 for FastAPI, 1/5 at 64 KiB, 1/25 at 1 MiB"
    latency = f" Latency at {options.rate} requests a second ({slower})."
    return (
        f"Median (lowest–highest) of {options.rounds} rounds of {options.duration} s."
        f"{latency if options.rate else ''} CPU is for one request.\n"
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else os.uname().machine}; "
        f"Envoy {version(locate('scripts/envoy.sh', 'which'), '--version')}, "
        f"Redis {version(locate('scripts/redis.sh'), '--version')}, "
        f"nginx {version('nginx', '-v')}, Node {version('node', '-v')}, "
        f"Python {version(sys.executable, '-V')}.\n"
    )


def main() -> None:
    options = parse_arguments()
    names = select(options.scenarios)
    variants = [Variant.parse(text) for text in options.compare] or [Variant()]
    results = [Result(scenario) for scenario in expand(names, variants)]
    options.out.mkdir(parents=True, exist_ok=True)
    footer = conditions(options)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        servers = Servers(Path(folder), cleanup)
        measured = {}
        for variant in variants if COSTS in names else []:
            with ExitStack() as envoys:
                measured[variant.name] = costs.measure(Stack(variant=variant), servers, envoys)
        play_rounds(results, servers, options)

    text = f"{report.markdown(results, measured)}\n{footer}"
    (options.out / "results.md").write_text(text)
    (options.out / "performance.svg").write_text(chart.draw(results))
    print(f"\n{text}\nWrote results.md and performance.svg in {options.out}")


if __name__ == "__main__":
    # Either signal unwinds the stack, which stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
