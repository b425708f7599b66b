"""The results as Markdown tables and an SVG chart."""

from dataclasses import dataclass, field
from html import escape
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
    tables = [
        _table(["Measure", "Result", "Target", ""], targets),
        _table([*columns, "Envoy CPU µs", "All CPU µs"], [_row(it, results) for it in results]),
    ]
    return "\n".join(filter(None, tables))


def _of_variant(title: str, variant: str) -> str:
    return f"{title} ({variant})" if variant else title


def _baseline(result: Result, results: list[Result]) -> Result | None:
    for other in results:
        stack = other.scenario.stack
        comparable = stack.layer != "filter" or stack.variant == result.scenario.stack.variant
        if other.scenario.name == result.scenario.baseline and comparable:
            return other
    return None


def _shares(result: Result, results: list[Result]) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels out."""
    baseline = _baseline(result, results)
    if not baseline:
        return []
    return [ours / theirs for ours, theirs in zip(result.rates, baseline.rates, strict=True)]


def _spread(values: list[float], style: str) -> str:
    if len(values) < 2:
        return "".join(format(value, style) for value in values)
    return f"{median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _target_row(result: Result, results: list[Result]) -> list[str]:
    target, shares = result.scenario.target or 0, _shares(result, results)
    verdict = _verdict(median(shares) >= target)
    measure = f"{result.title} / `{result.scenario.baseline}`"
    return [measure, _spread(shares, ".3f"), f"{target:.2f}", verdict]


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
        [_of_variant(measure, variant), value, target, _verdict(met)]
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
        _spread([it.total_cpu_us for it in result.throughputs], ",.0f"),
    ]


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows] if rows else []
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def chart(results: list[Result]) -> str:
    """A bar for each scenario with a target, and for its baseline; or for all, if none has one."""
    aimed = [it.scenario for it in results if it.scenario.target]
    names = {name for scenario in aimed for name in (scenario.name, scenario.baseline)}
    bars = [it for it in results if it.scenario.name in names] or results
    left = 20 + 7 * max((len(it.title) for it in bars), default=0)
    scale = 420 / max((max(it.rates) for it in bars), default=1)
    width, height = left + 490, 50 + 24 * len(bars)
    colours = {"none": "#9aa0a6", "filter": "#1a73e8", "peer": "#e8710a"}
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#202124">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="10" y="22" font-weight="bold">'
        "Requests a second: the median, and a line from the worst round to the best</text>",
    ]
    for number, bar in enumerate(bars):
        top, middle = 40 + 24 * number, median(bar.rates)
        low, high = left + min(bar.rates) * scale, left + max(bar.rates) * scale
        parts += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{escape(bar.title)}</text>',
            f'<rect x="{left}" y="{top}" width="{middle * scale:.0f}" height="17" '
            f'fill="{colours[bar.scenario.stack.layer]}"/>',
            f'<path d="M{low:.0f} {top + 8.5}H{high:.0f}" stroke="#202124"/>',
            f'<text x="{high + 6:.0f}" y="{top + 13}">{middle:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
