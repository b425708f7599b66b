"""The results as Markdown tables."""

from dataclasses import dataclass, field
from statistics import median

from costs import Costs
from load import Latency
from scenarios import Scenario
from throughput import Throughput

MOST_RECORD_BYTES = 750
MOST_RESERVATION_BYTES = 300


@dataclass
class Result:
    scenario: Scenario
    throughputs: list[Throughput] = field(default_factory=list)
    latencies: list[Latency] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [it.per_second for it in self.throughputs]

    @property
    def title(self) -> str:
        return _of_variant(self.scenario.title, self.scenario.stack.variant.name)


def markdown(results: list[Result], costs: dict[str, Costs]) -> str:
    targets = [_target_row(it, results) for it in results if it.scenario.target]
    for variant, cost in costs.items():
        targets += _cost_rows(variant, cost)
    columns = ["Scenario", "Name", "Requests/s", "Share", "p50 ms", "p99 ms"]
    cpu = ["Envoy CPU µs", "Redis CPU µs", "All CPU µs"]
    tables = [
        _table(["Measure", "Result", "Target", "Against the last release", "Target"], targets),
        _table([*columns, *cpu], [_row(it, results) for it in results]),
    ]
    return "\n".join(filter(None, tables))


def _of_variant(title: str, variant: str) -> str:
    return f"{title} ({variant})" if variant else title


def named(name: str | None, result: Result, results: list[Result]) -> Result | None:
    """The result with this name that `result` can be compared with."""
    for other in results:
        stack = other.scenario.stack
        has_variants = stack.layer == "filter" and not stack.released
        comparable = not has_variants or stack.variant == result.scenario.stack.variant
        if other.scenario.name == name and comparable:
            return other
    return None


def _ratios(result: Result, other: Result | None) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels out."""
    if not other:
        return []
    return [ours / theirs for ours, theirs in zip(result.rates, other.rates, strict=True)]


def _shares(result: Result, results: list[Result]) -> list[float]:
    return _ratios(result, named(result.scenario.baseline, result, results))


def _spread(values: list[float], style: str) -> str:
    if len(values) < 2:
        return "".join(format(value, style) for value in values)
    return f"{median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def _target_row(result: Result, results: list[Result]) -> list[str]:
    def judged(ratios: list[float], target: float | None) -> list[str]:
        verdict = _verdict(f"{target:.2f}", median(ratios) >= target) if target and ratios else ""
        return [_spread(ratios, ".2f"), verdict]

    scenario = result.scenario
    gains = _ratios(result, named(scenario.on_the_release().name, result, results))
    return [
        f"{result.title} / `{scenario.baseline}`",
        *judged(_shares(result, results), scenario.target),
        *judged(gains, scenario.gain),
    ]


def _cost_rows(variant: str, costs: Costs) -> list[list[str]]:
    fresh, replay = costs.fresh_round_trips, costs.replay_round_trips
    sizes = [
        ("a record with a 200-byte body", costs.record_bytes, MOST_RECORD_BYTES),
        ("a random key's reservation", costs.reservation_bytes, MOST_RESERVATION_BYTES),
    ]
    rows = [
        ("Store round trips, fresh key", f"{fresh:.2f}", "2", fresh <= 2),
        ("Store round trips, replay", f"{replay:.2f}", "1", replay <= 1),
        *(
            (f"Redis bytes for {what}", f"{size:.0f}", f"under {most}", size < most)
            for what, size, most in sizes
        ),
    ]
    return [
        [_of_variant(measure, variant), value, _verdict(target, met), "", ""]
        for measure, value, target, met in rows
    ]


def _row(result: Result, results: list[Result]) -> list[str]:
    return [
        result.title,
        f"`{result.scenario.name}`",
        _spread(result.rates, ",.0f"),
        _spread(_shares(result, results), ".2f"),
        _spread([it.p50_ms for it in result.latencies], ".2f"),
        _spread([it.p99_ms for it in result.latencies], ".1f"),
        _spread([it.envoy_cpu_us for it in result.throughputs], ",.0f"),
        _spread([it.redis_cpu_us for it in result.throughputs], ",.0f"),
        _spread([it.total_cpu_us for it in result.throughputs], ",.0f"),
    ]


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows] if rows else []
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
