"""The main results as an SVG chart: one group of bars for each baseline."""

from html import escape
from statistics import median

from report import Result, named
from scenarios import KIB, is_main

ROW, LEFT, BARS, RIGHT = 22, 290, 380, 60
COLOURS = {"none": "#9aa0a6", "filter": "#1a73e8", "peer": "#e8710a"}
TITLE = "Requests a second on one worker, 1 KiB. A black mark shows the last release."


def draw(results: list[Result]) -> str:
    groups: dict[str, list[Result]] = {}
    for result in results:
        baseline = named(result.scenario.baseline, result, results)
        if baseline and is_main(result.scenario) and result.scenario.size == KIB:
            groups.setdefault(baseline.scenario.name, [baseline]).append(result)
    scale = BARS / max((max(it.rates) for it in results), default=1)
    parts, top = [f'<text x="10" y="22" font-weight="bold">{TITLE}</text>'], 40
    for group in groups.values():
        for bar in group:
            released = named(bar.scenario.on_the_release().name, bar, results)
            parts += _bar(bar, released, top, scale)
            top += ROW
        top += ROW // 2
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + BARS + RIGHT}" height="{top}" '
        'font-family="sans-serif" font-size="13" fill="#202124">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    return "\n".join([*frame, *parts, "</svg>\n"])


def _bar(bar: Result, released: Result | None, top: int, scale: float) -> list[str]:
    rate, earlier = median(bar.rates), median(released.rates) if released else 0
    label = escape(bar.title[0].upper() + bar.title[1:])
    mark = f'<path d="M{LEFT + earlier * scale:.0f} {top}v16" stroke="#000" stroke-width="2"/>'
    return [
        f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
        f'<rect x="{LEFT}" y="{top}" width="{rate * scale:.0f}" height="16" '
        f'fill="{COLOURS[bar.scenario.stack.layer]}"/>',
        *([mark] if released else []),
        f'<text x="{LEFT + max(rate, earlier) * scale + 6:.0f}" y="{top + 13}">{rate:,.0f}</text>',
    ]
