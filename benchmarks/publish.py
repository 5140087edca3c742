"""Write the tables of docs/benchmarks.md and the chart docs/steps.svg from docs/benchmarks.json."""

import argparse
import re
from pathlib import Path

from benchmarks import chart, report, tables

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated(docs):
    """Each generated file, and what it should hold."""
    entries, page = report.load(docs / "benchmarks.json"), docs / "benchmarks.md"
    text = _TABLE.sub(lambda found: f"{found[1]}{tables.table(found[2], entries)}\n{found[3]}", page.read_text("utf-8"))
    return {page: text, docs / "steps.svg": chart.draw(entries)}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="*", help="written by --json; their cases replace those in the docs"
    )
    parser.add_argument("--docs", type=Path, default=DOCS, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    try:
        entries = [entry for path in args.results for entry in report.load(path).values()]
        report.store(args.docs / "benchmarks.json", entries)
        for path, text in generated(args.docs).items():
            path.write_text(text, "utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
