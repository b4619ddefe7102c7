"""Wall time of `torchverdict run` over that of the plain script, each with an empty compile cache."""

import argparse
import sys
from pathlib import Path

import models
from commands import build_precompiled_headers, workplace
from real_models import coverage

TARGET = 1.5


def compare(label, script, *arguments):
    with workplace(script) as place:
        # `run` turns huge pages on for itself, so the plain script gets them too.
        plain = place.python("program.py", *arguments, THP_MEM_ALLOC_ENABLE="1").seconds
    with workplace(script) as place:
        watched = place.torchverdict("run", "--out", "out", "program.py", *arguments).seconds
        report = place.report()
    checked = "; ".join(map(coverage, report["findings"]))
    checked += f". {report['summary']}" * (report["verdict"] in ("bug", "inconclusive"))
    print(f"{label:28}{plain:8.1f}{watched:8.1f}{watched / plain:8.2f}  {report['verdict']}, {checked}", flush=True)
    return watched / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", type=Path, help="scripts to time as well")
    parser.add_argument("--models", nargs="*", default=models.NAMES, help=", ".join(models.NAMES))
    parser.add_argument("--dtypes", nargs="*", default=models.DTYPES)
    options = parser.parse_args()
    build_precompiled_headers()
    print(f"{'':28}{'plain s':>8}{'run s':>8}{'ratio':>8}")
    ratios = [compare(script.stem, script) for script in options.scripts]
    for name in options.models:
        models.load(name, "float32")  # downloads it
        ratios += [compare(f"{name} {dtype}", models.__file__, name, dtype) for dtype in options.dtypes]
    print(f"{sum(ratio <= TARGET for ratio in ratios)} of {len(ratios)} within {TARGET} times; worst {max(ratios):.2f}")
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
