"""Turn the results of `race.py --json` into the table and the chart of docs/performance.md."""

from __future__ import annotations

import argparse
import json
import math
import statistics
from pathlib import Path

NAMES = {
    "headrace": "headrace",
    "tensorflow": "TensorFlow",
    "xla": "XLA",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "litert": "LiteRT",
    "ctranslate2": "CTranslate2",
}
Results = dict[str, dict[str, dict]]


def fastest_peer(engines: dict[str, dict]) -> tuple[str, float]:
    """Its name, and headrace's speed over it."""
    timed = {name: x["seconds"] for name, x in engines.items() if "seconds" in x}
    ours = timed.pop("headrace")
    name = min(timed, key=timed.__getitem__)
    return NAMES[name], timed[name] / ours


def _cell(result: dict) -> str:
    return result.get("failed") or f"{result['seconds'] * 1e3:.4g}"


def table(results: Results) -> str:
    raced = [name for name in NAMES if any(name in engines for engines in results.values())]
    head = ["Workload", *map(NAMES.get, raced), "Over the fastest", "Memory over TensorFlow's"]
    lines = [" | ".join(head), "|".join(["---", *["--:"] * (len(head) - 1)])]
    families: dict[str, list[float]] = {}
    for workload, engines in results.items():
        cells = [_cell(engines[name]) if name in engines else "" for name in raced]
        ratio = fastest_peer(engines)[1]
        memory = engines["headrace"]["megabytes"] / engines["tensorflow"]["megabytes"]
        lines.append(" | ".join([workload, *cells, f"{ratio:.2f}x", f"{memory:.2f}x"]))
        families.setdefault(workload.split("/")[0], []).append(ratio)
    means = (f"{name} {statistics.geometric_mean(x):.2f}x" for name, x in families.items())
    return "".join(f"| {line} |\n" for line in lines) + f"\nGeometric means: {', '.join(means)}.\n"


def chart(results: Results) -> str:
    """Bars on a logarithmic scale, from the line where headrace and its fastest peer tie."""
    tie, octave, row = 250, 100, 22
    height = row * len(results) + 56
    parts = [f'<rect width="760" height="{height}" fill="white"/>']
    parts.append(f'<text x="{tie}" y="18" font-weight="bold">Speed over the fastest peer</text>')
    for power in range(5):
        x = tie + power * octave
        parts.append(f'<path d="M{x} 28V{height - 22}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{2**power}x</text>')
    for position, (workload, engines) in enumerate(results.items()):
        peer, ratio = fastest_peer(engines)
        y, end = 32 + position * row, tie + math.log2(ratio) * octave
        colour = "#2a6fb0" if ratio >= 1 else "#c0392b"
        parts += [
            f'<text x="8" y="{y + 12}">{workload}</text>',
            f'<path d="M{tie} {y + 8}H{end:.0f}" stroke="{colour}" stroke-width="15"/>',
            f'<text x="{max(end, tie) + 6:.0f}" y="{y + 12}">{ratio:.2f}x {peer}</text>',
        ]
    size = f'viewBox="0 0 760 {height}" width="760" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="write an SVG file here")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())["results"]
    print(table(results), end="")
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
