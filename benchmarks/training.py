"""Does 50 steps of training end with the same weights under `run`, on one thread, and with no false bug?"""

import argparse
import json
import sys
from pathlib import Path

from commands import workplace

PROGRAM = Path(__file__).with_name("training_loop.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["distilgpt2", "resnet18"])
    failed = False
    for name in parser.parse_args().names:
        with workplace(PROGRAM, also=[PROGRAM.with_name("models.py")]) as place:
            results = []
            for run in (place.python, lambda *words: place.torchverdict("run", "--out", "out", *words)):
                run("program.py", name)
                results.append(json.loads((place.folder / "result.json").read_text()))
                (place.folder / "result.json").unlink()
            report = place.report()
        (region,) = report["regions"]
        same = results[0] == results[1]
        failed |= not same or report["verdict"] in ("bug", "inconclusive")
        checked = f"{region['calls_checked']} of {region['calls']} calls, {region['gradients_checked']} backward"
        print(f"{name:12}same weights: {same!s:7}{checked}  {report['verdict']}: {report['summary']}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
