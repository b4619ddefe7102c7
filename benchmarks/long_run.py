"""A GPT's training loop under `run`: its wall time over the plain script's, its memory as it goes, and its weights."""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checked_step
from commands import build_precompiled_headers, workplace

TARGET, FEWEST_CHECKS = 1.1, 10
PROGRAM = """\
import hashlib, re, sys, torch
from checked_step import VOCABULARY, gpt

steps, layers, width, tokens = map(int, sys.argv[1:])
torch.manual_seed(0)
torch.set_num_threads(1)  # with more, two plain runs end with other bits
model = gpt(layers, width)
fast, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 3e-4)
for step in range(1, steps + 1):
    ids = (torch.randint(VOCABULARY, (4, 1)) + torch.randint(3, (4, tokens // 4)).cumsum(1)) % VOCABULARY
    torch.nn.functional.cross_entropy(fast(ids).flatten(0, 1), ids.roll(-1).flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % (steps // 10) == 0:
        print("resident", int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
print("weights", hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest())
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 1000), ("layers", 4), ("width", 256), ("tokens", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    words = ["program.py", *vars(parser.parse_args()).values()]
    build_precompiled_headers()
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "loop.py")).write_text(PROGRAM)
        with (
            workplace(script, [checked_step.__file__]) as first,
            workplace(script, [checked_step.__file__]) as second,
            ThreadPoolExecutor() as pool,
        ):
            # At the same time, because a machine's speed changes by more than the difference.
            running = pool.submit(first.python, *words, THP_MEM_ALLOC_ENABLE="1")
            watched, plain = second.torchverdict("run", "--out", "out", *words), running.result()
            report = second.report()
    for label, done in (("plain", plain), ("run", watched)):
        print(
            f"{label:6}{done.seconds:7.1f} s; MB after each tenth:", *re.findall(r"^resident (\d+)", done.output, re.M)
        )
    ratio, checked = watched.seconds / plain.seconds, report["regions"][0]["gradients_checked"]
    (first,), (second,) = (re.findall(r"^weights (\w+)", done.output, re.M) for done in (plain, watched))
    print(f"{ratio:.2f} times; {report['verdict']}, {checked} steps checked; the same weights: {first == second}")
    return ratio > TARGET or checked < FEWEST_CHECKS or first != second


if __name__ == "__main__":
    sys.exit(main())
