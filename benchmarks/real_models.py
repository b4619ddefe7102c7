"""Are correct models accused? Judges a forward and a backward pass of each. Exits 1 unless all are harmless."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import models


def judge(script_words, env=None):
    """Returns report.json of `torchverdict run`."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "torchverdict", "run", "--out", out, *script_words]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode not in (0, 1, 3):
            sys.exit(done.stderr)
        return json.loads(Path(out, "report.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=models.NAMES, help=", ".join(models.NAMES))
    all_harmless = True
    for name in parser.parse_args().names:
        for dtype in models.DTYPES:
            report = judge([models.__file__, name, dtype])
            gradients = sum(region["gradients_checked"] for region in report["regions"])
            harmless = report["verdict"] in ("identical", "rounding", "unspecified") and gradients > 0
            all_harmless &= harmless
            detail = "" if harmless else report["summary"]
            print(f"{name:12}{dtype:10}{report['verdict']:14}backward passes judged: {gradients}  {detail}", flush=True)
    return not all_harmless


if __name__ == "__main__":
    sys.exit(main())
