"""Draws the README's chart from the table in docs/performance.md.

python benches/chart.py docs/performance.md > docs/speed.svg
"""

import re
import sys
from pathlib import Path

ROWS = {
    "small-warm": "20,000 small files, warm",
    "small-cold": "20,000 small files, cold",
    "large-warm": "1 GiB file, warm",
    "large-cold": "1 GiB file, cold",
    "write-close": "Write and close 1 GiB",
}
COLOURS = {"warmfs": "#d9480f", "local": "#868e96", "s5cmd": "#868e96"}
PEER_COLOUR = "#1971c2"
WIDTH, NAMES_END, BARS_START, BAR_WIDTH, LINE = 720, 260, 268, 380, 20


def seconds_by_row(markdown: str) -> dict[str, dict[str, float]]:
    """A row's later targets are on lines of their own, with no name."""
    rows: dict[str, dict[str, float]] = {}
    current: dict[str, float] = {}
    for line in markdown.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) < 9 or not re.fullmatch(r"([\d.]+ s( \(.*\))?)?", cells[3]):
            continue
        if cells[1]:
            current = rows.setdefault(cells[1].strip("`"), {})
        for name, time in re.findall(r"(\S+) ([\d.]+) s", f"warmfs {cells[3]}, {cells[4]}"):
            current.setdefault(name, float(time))
    return rows


def draw(rows: dict[str, dict[str, float]]) -> str:
    parts = ['<text x="12" y="24" font-weight="bold">Seconds; shorter is better. One scale per group.</text>']
    top = 44
    for row, title in ROWS.items():
        times = rows[row]
        parts.append(f'<text x="12" y="{top + 13}">{title}</text>')
        for name, time in sorted(times.items(), key=lambda column: column[0] not in COLOURS):
            width, colour = BAR_WIDTH * time / max(times.values()), COLOURS.get(name, PEER_COLOUR)
            parts += [
                f'<text x="{NAMES_END}" y="{top + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{BARS_START}" y="{top}" width="{width:.1f}" height="16" fill="{colour}"/>',
                f'<text x="{BARS_START + width + 6:.1f}" y="{top + 13}">{time:g}</text>',
            ]
            top += LINE
        top += 12
    size = f'width="{WIDTH}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(draw(seconds_by_row(Path(sys.argv[1]).read_text())))
