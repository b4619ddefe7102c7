"""Are correct models accused? Judges a forward and a backward pass of each. Exits 1 unless all are harmless."""

import argparse
import itertools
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


def coverage(finding):
    if not (kernels := finding["kernels"]):
        return f"{finding['phase']} no kernels"
    return f"{finding['phase']} {kernels['checked']} of {kernels['operators']} to {kernels['resolution']:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = (*models.NAMES, models.LLAMA)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--precisions", nargs="+", choices=models.PRECISIONS, default=models.PRECISIONS)
    parser.add_argument("--way", nargs=1, choices=models.WAYS, default=[])
    options, all_harmless = parser.parse_args(), True
    for name, precision in itertools.product(options.names, options.precisions):
        report = judge([models.__file__, name, precision, *options.way])
        gradients = sum(region["gradients_checked"] for region in report["regions"])
        harmless = report["verdict"] in ("identical", "rounding", "unspecified")
        all_harmless &= harmless and (gradients > 0 or options.way == ["inference"])
        detail = "; ".join(map(coverage, report["findings"])) if harmless else report["summary"]
        print(f"{name:12}{precision:10}{report['verdict']:14}{detail}", flush=True)
    return not all_harmless


if __name__ == "__main__":
    sys.exit(main())
