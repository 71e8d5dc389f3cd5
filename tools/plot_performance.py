#!/usr/bin/env python3
"""Draws docs/performance.svg from the first table of docs/performance.md, so that each figure is written once."""

import math
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABEL_WIDTH, PANEL_WIDTH, ROW_HEIGHT, TOP = 220, 330, 26, 62
MAX_RATIO = 20
COLOURS = {"ours": "#1f6fb2", "peer": "#b8b8b8", "limit": "#222222"}


@dataclass
class Cell:
    ours: float
    peer: float
    limit: float | None


def read_table(text: str) -> tuple[list[str], dict[str, list[Cell]]]:
    """The models' names, and each row's cells. A model has three columns: ours, llama.cpp's and the limit."""
    lines = takewhile(lambda line: line.startswith("|"), text[text.index("\n|") + 1 :].splitlines())
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines)
    table = {}
    for label, *cells in rows:
        numbers = [float(cell.replace(",", "") or 0) for cell in cells]
        table[label] = [Cell(numbers[i], numbers[i + 1], numbers[i + 2] or None) for i in range(0, len(numbers), 3)]
    return header[1::3], table


def label_at(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, series: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{COLOURS[series]}"/>'


def length(ratio: float) -> float:
    return (PANEL_WIDTH - 50) * math.log(2 * ratio) / math.log(2 * MAX_RATIO)


def draw_cell(left: float, top: float, cell: Cell) -> list[str]:
    ratio = cell.ours / cell.peer
    shapes = [box(left, top, length(ratio), 14, "ours"), box(left, top + 15, length(1), 5, "peer")]
    if cell.limit is not None:
        shapes.append(box(left + length(cell.limit / cell.peer), top - 1, 2, 22, "limit"))
    return [*shapes, f'<g fill="white">{label_at(left + 4, top + 11, f"{ratio:.1f}x")}</g>']


def draw(models: list[str], table: dict[str, list[Cell]]) -> str:
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(models), TOP + ROW_HEIGHT * len(table) + 20
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        label_at(8, 22, "Tokens a second, as a multiple of llama.cpp's (log scale)"),
    ]
    for i, (series, name) in enumerate({"ours": "Outrider", "peer": "llama.cpp", "limit": "The card's limit"}.items()):
        x = width - 340 + 100 * i
        shapes += [box(x, 12, 2 if series == "limit" else 12, 12, series), label_at(x + 16, 22, name)]
    for column, model in enumerate(models):
        left = LABEL_WIDTH + column * PANEL_WIDTH
        shapes.append(label_at(left, TOP - 12, model))
        shapes += [label_at(left + length(ratio), height - 8, f"{ratio}x", "middle") for ratio in (1, 2, 5, 10, 20)]
    for row, (label, cells) in enumerate(table.items()):
        top = TOP + row * ROW_HEIGHT
        shapes.append(label_at(LABEL_WIDTH - 10, top + 13, label, "end"))
        for column, cell in enumerate(cells):
            shapes += draw_cell(LABEL_WIDTH + column * PANEL_WIDTH, top, cell)
    font = 'font-family="sans-serif" font-size="12"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {font}>'
    return "\n".join([svg, *shapes, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(*read_table((DOCS / "performance.md").read_text())))
