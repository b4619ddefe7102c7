"""Is each verdict on the corpus right? A script that passes under this torch has no bug here, whatever its label."""

import argparse
import json
import sys
from pathlib import Path

from commands import workplace

CORPUS = Path(__file__).parent.parent / "corpus"
HARMLESS = {"rounding", "unspecified"}
RIGHT = {"bug": {"bug"}, "benign": HARMLESS, "debatable": HARMLESS | {"bug"}, "passes": HARMLESS | {"identical"}}


def main():
    labels = json.loads((CORPUS / "labels.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(labels))
    names, right = parser.parse_args().names, 0
    with workplace(__file__) as place:
        for name in names:
            place.start_over(CORPUS / f"{name}.py")
            label = labels[name]["label"] if place.python("program.py").status else "passes"
            place.start_over(CORPUS / f"{name}.py")
            place.torchverdict("run", "--out", "out", "program.py")
            report = place.report()
            is_right = report["verdict"] in RIGHT[label]
            right += is_right
            print(f"{name:36}{label:11}{report['verdict']:14}{'' if is_right else report['summary']}", flush=True)
    print(f"{right} of {len(names)} right")
    return right < len(names)


if __name__ == "__main__":
    sys.exit(main())
