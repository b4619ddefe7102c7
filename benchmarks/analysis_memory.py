"""Peak memory of `analyze` as a model gets ten times deeper at fixed weights. Linux only."""

import argparse
import sys
import tempfile
from pathlib import Path

from commands import workplace

TARGET = 1.5
PROGRAM = """\
import torch

torch.manual_seed(0)
weight = torch.randn(64, 64) / 8


def model(x):
    for _ in range({depth}):
        x = x + torch.tanh(x @ weight) / {depth}
    return torch.add(x @ weight, x, alpha=0.9)


torch.compile(model)(torch.randn({rows}, 64))
"""


def measure(depth, rows):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "deep.py")
        script.write_text(PROGRAM.format(depth=depth, rows=rows))
        with workplace(script) as place:
            place.torchverdict("run", "--out", "out", "program.py")
            peak = place.torchverdict("analyze", "out", "--rerun").peak_megabytes
            count = len(place.finding()["analysis"]["trace"]["intermediates"])
    print(f"{depth:6}{count:15}{count * rows * 64 * 4 / 2**20:13.0f}{peak:10.0f}", flush=True)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--rows", type=int, default=8192)
    options = parser.parse_args()
    print(f"{'depth':>6}{'intermediates':>15}{'their MB':>13}{'peak MB':>10}")
    shallow, deep = (measure(depth, options.rows) for depth in (options.depth, 10 * options.depth))
    print(f"ratio {deep / shallow:.2f}")
    return deep / shallow > TARGET


if __name__ == "__main__":
    sys.exit(main())
