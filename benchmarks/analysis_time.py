"""Wall time of `analyze`, with its tested workaround, over that of the plain script with a cold cache."""

import argparse
import sys
from pathlib import Path

from commands import build_precompiled_headers, workplace

TARGET = 1.0


def compare(script, rerun):
    with workplace(script) as place:
        plain = place.python("program.py").seconds
    with workplace(script) as place:
        watched = place.torchverdict("run", "--out", "out", "program.py").seconds
        analysis = place.torchverdict("analyze", "out", "--rerun" if rerun else "--no-rerun").seconds
        finding = place.finding()
    verified = bool(finding["workaround"] and finding["workaround"]["verified" if rerun else "tested_on_case"])
    found = f"module {finding['source']['module']}, line {finding['source']['line']}, workaround verified: {verified}"
    print(f"{script.stem:28}{plain:9.1f}{watched:9.1f}{analysis:10.1f}{analysis / plain:7.2f}  {found}", flush=True)
    return analysis / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", type=Path, help="scripts that have a bug")
    parser.add_argument("--rerun", action="store_true", help="also verify the workaround on the whole program")
    options = parser.parse_args()
    build_precompiled_headers()
    print(f"{'':28}{'plain s':>9}{'run s':>9}{'analyze s':>10}{'ratio':>7}")
    return max(compare(script, options.rerun) for script in options.scripts) > TARGET


if __name__ == "__main__":
    sys.exit(main())
