"""Draws the whole training steps: time and peak memory of stock, the best peer and fusedops."""

from html import escape

from benchmarks.steps.jobs import JOBS
from benchmarks.tables import NAMES, best_peer, timed
from benchmarks.targets import OURS

# There is no background, and every colour is legible on both white and black.
_STOCK, _PEER, _OURS, _INK = "#9aa0a6", "#d9922e", "#2f7ee0", "#757c85"
_LEGEND = {"stock": _STOCK, "the fastest peer": _PEER, "fusedops.patch": _OURS}
# Heading, key in the JSON, divisor, decimals, left edge.
_PANELS = (("Time of a step, ms", "ms", 1, 0, 220), ("Peak memory, GiB", "peak_mib", 1024, 1, 590))
_WIDTH, _LONGEST_BAR, _BAR_PITCH, _GAP, _TOP = 870, 230, 12, 9, 84


def _text(x, y, words, size=13, bold=False, colour=_INK):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{colour}"{weight}>{escape(words)}</text>'


def _box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" rx="1.5" fill="{colour}"/>'


def _shown(entry):
    colours = {best_peer(entry): _PEER, "eager": _STOCK, OURS: _OURS}
    return {name: colours[name] for name in ("eager", best_peer(entry), OURS) if name in timed(entry)}


def _bars(entry, top):
    """Each job has its own scale, since their times differ fortyfold."""
    shown = _shown(entry)
    for _, key, divisor, decimals, left in _PANELS:
        values = {name: value for name, value in entry.get(key, {}).items() if name in shown}
        for row, (name, colour) in enumerate(shown.items()):
            if name in values:
                y, width = top + row * _BAR_PITCH, _LONGEST_BAR * values[name] / max(values.values())
                label = f"{values[name] / divisor:.{decimals}f}"
                label += f" {NAMES[name]}" if colour == _PEER and key == "ms" else ""
                yield _box(left, y, width, _BAR_PITCH - 2, colour)
                yield _text(left + width + 5, y + 9, label, 11, name == OURS, colour if name == OURS else _INK)


def draw(entries):
    """The SVG document. A contender that failed, or whose figures were rejected, has no bar."""
    jobs = [(job, entries[job.case]) for job in JOBS if _shown(entries.get(job.case, {}))]
    if not jobs:
        raise ValueError("there is no timed step: run `python -m benchmarks -k step --json FILE`")
    devices = " or ".join(sorted({entry["device"] for _, entry in jobs}))
    title = f"A whole training step on one {devices} (shorter is better; each job has its own scale)"
    parts, x = [f"<title>{escape(title)}</title>", _text(0, 18, title, 15, bold=True)], 0
    for label, colour in _LEGEND.items():
        parts += [_box(x, 32, 12, 12, colour), _text(x + 18, 43, label)]
        x += 44 + 7 * len(label)
    parts += [_text(left, _TOP - 12, heading, bold=True) for heading, *_, left in _PANELS]
    top = _TOP
    for job, entry in jobs:
        parts += [_text(0, top + 10, job.title, 12, bold=True), _text(0, top + 23, f"{job.batch} x {job.length}", 11)]
        parts += _bars(entry, top)
        top += _BAR_PITCH * max(2, len(_shown(entry))) + _GAP

    size = f'width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])
