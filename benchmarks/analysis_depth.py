"""Time and peak memory of `analyze` as a model with one bug gets ten times deeper. Linux only."""

import argparse
import sys
import tempfile
from pathlib import Path

from commands import build_precompiled_headers, workplace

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
            done = place.torchverdict("analyze", "out", "--no-rerun")
            has_fix = place.finding()["workaround"] is not None
    print(f"{depth:6}{done.seconds:10.1f}{done.peak_megabytes:10.0f}  workaround: {has_fix}", flush=True)
    return done.seconds, done.peak_megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--rows", type=int, default=8192)
    options = parser.parse_args()
    build_precompiled_headers()
    print(f"{'depth':>6}{'seconds':>10}{'peak MB':>10}")
    shallow, deep = (measure(depth, options.rows) for depth in (options.depth, 10 * options.depth))
    time, memory = (later / first for first, later in zip(shallow, deep, strict=True))
    print(f"{'ratio':>6}{time:10.2f}{memory:10.2f}")
    return max(time, memory) > TARGET


if __name__ == "__main__":
    sys.exit(main())
