"""Draw the whole training steps of a benchmark's JSON: time and peak memory, by contender."""

import argparse
import json
from html import escape
from pathlib import Path

# Each contender's label and colour. There is no background, and every colour is legible on both white and black.
_SERIES = {
    "eager": ("stock", "#9aa0a6"),
    "compile": ("torch.compile", "#d9922e"),
    "liger": ("Liger-Kernel", "#b57ac0"),
    "fusedops": ("fusedops.patch", "#2f7ee0"),
    "fp8": ("fusedops.patch, FP8", "#22a699"),
}
_OURS = ("fusedops", "fp8")
_INK = "#757c85"
# Heading, key in the JSON, divisor, decimals, left edge.
_PANELS = (("Time of a step, ms", "ms", 1, 0, 180), ("Peak memory, GiB", "peak_mib", 1024, 1, 520))
_WIDTH, _LONGEST_BAR, _BAR_PITCH, _LINE, _GAP, _TOP = 840, 275, 15, 15, 16, 96


def _text(x, y, words, size=13, bold=False, colour=_INK):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{colour}"{weight}>{escape(words)}</text>'


def _box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" rx="1.5" fill="{colour}"/>'


def _shown(entry):
    return [name for name in _SERIES if name in entry["ms"] and name not in entry["errors"]]


def _legend(entries):
    x = 0
    for name, (label, colour) in _SERIES.items():
        if any(name in _shown(entry) for entry in entries):
            yield _box(x, 36, 12, 12, colour)
            yield _text(x + 18, 47, label)
            x += 44 + 7 * len(label)


def _bars(entry, top, largest):
    for _, key, divisor, decimals, left in _PANELS:
        for row, name in enumerate(_shown(entry)):
            if (value := entry[key].get(name)) is not None:
                y, width, colour = top + row * _BAR_PITCH, _LONGEST_BAR * value / largest[key], _SERIES[name][1]
                yield _box(left, y, width, _BAR_PITCH - 3, colour)
                label = f"{value / divisor:.{decimals}f}"
                yield _text(left + width + 5, y + 10.5, label, 12, name in _OURS, colour if name in _OURS else _INK)


def draw(figures):
    """The SVG document. A contender that failed, or whose figures were rejected, has no bar."""
    entries = [entry for entry in figures["cases"] if entry["case"].startswith("step ") and _shown(entry)]
    if not entries:
        raise ValueError("there is no timed whole-step case: run `python -m benchmarks -k step --json FILE`")
    entries.sort(key=lambda entry: entry["host_bound"])
    largest = {
        key: max(entry[key].get(name, 0) for entry in entries for name in _shown(entry)) for _, key, *_ in _PANELS
    }

    title = f"A whole training step on one {figures['device']} (shorter is better)"
    parts = [f"<title>{escape(title)}</title>", _text(0, 18, title, 16, bold=True), *_legend(entries)]
    parts += [_text(left, _TOP - 12, heading, bold=True) for heading, key, *_, left in _PANELS if largest[key]]
    top = _TOP
    for entry in entries:
        model, *details = entry["title"].splitlines()
        parts.append(_text(0, top + 11, model, 12, bold=True))
        parts += [_text(0, top + 11 + _LINE * row, line, 12) for row, line in enumerate(details, 1)]
        parts += _bars(entry, top, largest)
        top += max(_BAR_PITCH * len(_shown(entry)), _LINE * (1 + len(details))) + _GAP

    size = f'width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="written by python -m benchmarks --json")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args(argv)
    try:
        args.svg.write_text(draw(json.loads(args.results.read_text())))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
