"""The chart of docs/performance.md. A run leaves it in build/, to be copied there with its figures."""

from pathlib import Path
from statistics import median

PATH = Path("build/performance.svg")
_WIDTH, _LEFT, _BARS, _ROW = 720, 170, 390, 30
_STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2430 } .title { font-weight: 600 } .soft { fill: #646b7a }
rect { fill: #b4bac6 } .ours { fill: #3563e9 } .paper { fill: #fff }
@media (prefers-color-scheme: dark) {
  text { fill: #e6e8ee } .soft { fill: #9aa2b3 } rect { fill: #565e70 } .ours { fill: #6f94ff } .paper { fill: #14171f }
}
"""


def write(groups):
    """`groups` has, by title and then by name, the measured rounds."""
    longest = max(median(it.rate for it in rounds) for group in groups.values() for rounds in group.values())
    parts, y = [], 8
    for title, group in groups.items():
        y += _ROW
        parts.append(f'<text class="title" x="16" y="{y - 6}">{title}: calls/s on one worker, and CPU per call</text>')
        for name, rounds in group.items():
            rate, cpu_us = median(it.rate for it in rounds), median(it.cpu_us for it in rounds)
            width, style = round(rate / longest * _BARS), ' class="ours"' * name.startswith("Callgate")
            parts += (
                f'<text x="{_LEFT - 10}" y="{y + 20}" text-anchor="end">{name}</text>',
                f'<rect{style} x="{_LEFT}" y="{y + 5}" width="{width}" height="20" rx="3"/>',
                f'<text x="{_LEFT + width + 8}" y="{y + 20}">{rate:,.0f}',
                f'<tspan class="soft" dx="10">{cpu_us:,.0f} µs</tspan></text>',
            )
            y += _ROW
        y += 12
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y}" width="{_WIDTH}"><style>{_STYLE}</style>'
    )
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_text(
        "\n".join([head, f'<rect class="paper" width="{_WIDTH}" height="{y}" rx="8"/>', *parts, "</svg>\n"])
    )
