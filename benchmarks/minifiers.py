"""Our minifier beside PyTorch's post-AOT accuracy minifier. Each captures with a cold cache; the rest is timed.

Ours runs isolated and without an earlier `analyze`, so its time includes its final replay.
"""

import argparse
import re
import shutil
import sys
from pathlib import Path

from commands import build_precompiled_headers, workplace

STOCK_MODES = {"default": ([], 10), "no-isolate": (["--no-isolate"], 5)}


def ours(script):
    with workplace(script) as place:
        place.torchverdict("run", "--out", "out", "program.py")
        done = place.torchverdict("minify", "out", "--rerun")
        repro = place.finding()["repro"]
    # PyTorch's minifier ends there: it shrinks no shapes or values, and replays nothing.
    fewest = re.search(rf", {repro['ops']} ops? on .*; \d+ trials, (\d+) s", done.output)
    note = f"replayed: {repro['replayed']}; had that few ops after {fewest and fewest[1]} s"
    _row(script, "torchverdict", done.seconds, repro["trials"], repro["lines"], repro["ops"], note)
    return done.seconds


def stock(script, modes):
    """Seconds by mode, for those that gave a repro."""
    times = {}
    with workplace(script) as place:
        place.python("program.py", TORCHDYNAMO_REPRO_AFTER="aot", TORCHDYNAMO_REPRO_LEVEL="4")
        launcher = next(place.folder.glob("torch_compile_debug/*/minifier/minifier_launcher.py"), None)
        if launcher is None:
            print(f"{script.stem:32}{'PyTorch':20}never triggers", flush=True)
            return times
        cache, captured, repro = (place.folder / name for name in ("cache", "cache-after-capture", "repro.py"))
        cache.rename(captured)
        for mode in modes:
            shutil.rmtree(cache, ignore_errors=True)
            shutil.copytree(captured, cache)
            repro.unlink(missing_ok=True)
            done = place.python(launcher, "minify", *STOCK_MODES[mode][0])
            if not repro.exists():
                print(f"{script.stem:32}{f'PyTorch {mode}':20}writes no repro", flush=True)
                break
            text, queries = repro.read_text(), re.search(r"Made (\d+) queries", done.output)
            ops = len(re.findall(r"= torch\.ops\.", text))
            _row(script, f"PyTorch {mode}", done.seconds, queries and queries[1], len(text.splitlines()), ops, "")
            times[mode] = done.seconds
    return times


def _row(script, tool, seconds, trials, lines, ops, note):
    print(f"{script.stem:32}{tool:20}{seconds:8.1f}{trials!s:>8}{lines:7}{ops!s:>6}  {note}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", type=Path, help="scripts that have a bug")
    parser.add_argument("--modes", nargs="+", default=list(STOCK_MODES), choices=list(STOCK_MODES))
    options = parser.parse_args()
    build_precompiled_headers()
    print(f"{'':52}{'seconds':>8}{'trials':>8}{'lines':>7}{'ops':>6}")
    for script in options.scripts:
        theirs = stock(script, options.modes)
        mine = theirs and ours(script)
        for mode, seconds in theirs.items():
            print(
                f"{'':32}{seconds / mine:.1f} times as fast as {mode} (target on a large model: {STOCK_MODES[mode][1]})"
            )


if __name__ == "__main__":
    sys.exit(main())
