"""Peak memory of `run` and `analyze` on GPT-2, over that of the plain script."""

import argparse
import shutil
import sys

import models
from commands import workplace

# `analyze` also holds the compiled intermediates.
TARGETS = {"run": 2, "analyze": 3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backward", action="store_true", help="a training step, and not inference")
    parser.add_argument("--no-analyze", action="store_true")
    parser.add_argument("--cold", action="store_true", help="empty the compile cache that the plain script leaves")
    options = parser.parse_args()
    arguments = ["program.py", "gpt2", "float32", *["inference"] * (not options.backward)]
    with workplace(models.__file__) as place:
        plain = place.python(*arguments).peak_megabytes
        print(f"{'plain':10}{plain:7.0f} MB", flush=True)
        if options.cold:
            shutil.rmtree(place.folder / "cache")
        misses = 0
        for words in [("run", "--out", "out", *arguments), *[("analyze", "out", "--rerun")] * (not options.no_analyze)]:
            done = place.torchverdict(*words)
            ratio = done.peak_megabytes / plain
            misses += ratio > TARGETS[words[0]]
            print(f"{words[0]:10}{done.peak_megabytes:7.0f} MB{ratio:6.2f} times{done.seconds:6.0f} s", flush=True)
        print(f"{place.report()['verdict']}: {place.finding()['cause']}")
    return misses > 0


if __name__ == "__main__":
    sys.exit(main())
