"""Peak memory of `run` and `analyze` on GPT-2, over that of the plain script."""

import argparse
import sys

import models
from commands import workplace

TARGET = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backward", action="store_true", help="a training step, and not inference")
    arguments = ["program.py", "gpt2", "float32", *["inference"] * (not parser.parse_args().backward)]
    with workplace(models.__file__) as place:
        plain = place.python(*arguments).peak_megabytes
        print(f"{'plain':10}{plain:7.0f} MB", flush=True)
        ratios = []
        for words in (("run", "--out", "out", *arguments), ("analyze", "out")):
            done = place.torchverdict(*words)
            ratios.append(done.peak_megabytes / plain)
            print(f"{words[0]:10}{done.peak_megabytes:7.0f} MB{ratios[-1]:6.2f} times{done.seconds:6.0f} s", flush=True)
        print(f"{place.report()['verdict']}: {place.finding()['cause']}")
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
