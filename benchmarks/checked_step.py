"""What a checked training step of a GPT costs once everything is compiled: its time, or with --memory its memory."""

import argparse
import contextlib
import ctypes
import gc
import re
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import torchverdict
from torchverdict.tape.disk_store import DiskStore
from torchverdict.watching.watcher import watcher

VOCABULARY, LENGTH = 1024, 128
PRECISIONS = ("float32", "autocast")
# glibc's M_MMAP_THRESHOLD. Above it, memory that is freed goes straight back to the system.
MMAP_THRESHOLD = -3


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out, self.drop = nn.Linear(width, width), nn.Dropout(dropout)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in self.attend(x).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.drop(self.mix(x))


def gpt(layers, width, dropout=0.0):
    blocks = (Block(width, dropout) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def megabytes(step):
    """The most that it adds to the resident memory, and all that it writes to temporary files."""

    def resident(field):
        return int(re.search(rf"^{field}:\s*(\d+)", Path("/proc/self/status").read_text(), re.M)[1]) / 2**10

    def noting(disk, data, is_private, store=DiskStore._store):
        kept = store(disk, data, is_private)
        written.append(len(data) * (not kept.untyped_storage().resizable()))
        return kept

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before, written = resident("VmRSS"), []
    with mock.patch.object(DiskStore, "_store", noting):
        step()
    return resident("VmHWM") - before + sum(written) / 2**20


def measure(options, autocast):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, device = gpt(options.layers, options.width, options.dropout), options.device
    ids = torch.randint(VOCABULARY, (options.batch or (32 if options.memory else 4), LENGTH), device=device)
    fast = torch.compile(model.to(device))

    def step(forward=fast):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(forward(ids).flatten(0, 1), ids.roll(-1).flatten())
        loss.backward()
        loss.item()
        model.zero_grad()

    if options.compiled_before:
        step()
    with contextlib.ExitStack() as stack:
        if options.memory:
            # Compiling takes memory of its own, so that is done first.
            stack.enter_context(hooks_only())
            step()
            compiled = megabytes(step)
        session = stack.enter_context(torchverdict.watch(check_every=1))
        if options.memory:
            first, later = megabytes(step) / compiled, max(megabytes(step) for _ in range(2)) / compiled
            figures = (
                f"a compiled step adds {compiled:.0f} MB; checked, {first:.1f} times that at first, then {later:.1f}"
            )
        else:
            # In turns, since a machine's speed drifts. The first pair is not counted.
            _, *pairs = [(seconds(lambda: step(model)), seconds(step)) for _ in range(options.steps + 1)]
            eager, checked = map(statistics.median, zip(*pairs, strict=True))
            ratio = statistics.median(checked / eager for eager, checked in pairs)
            figures = f"eager {eager:.4f} s  checked {checked:.2f} s  {ratio:.1f} times"
    print(f"{'autocast' if autocast else 'float32':10}{figures}  {session.verdict}", flush=True)
    if not session.verdict.harmless:
        print(session)
    return session.verdict.harmless


@contextlib.contextmanager
def hooks_only():
    """Graphs that are compiled meanwhile can be tapped later, and nothing is checked."""
    watcher.open()
    try:
        yield
    finally:
        watcher.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, help=f"sequences of {LENGTH} tokens: 4, or with --memory 32")
    parser.add_argument("--steps", type=int, default=7, help="that are timed")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--compiled-before", action="store_true", help="compile before the watching begins")
    parser.add_argument("--memory", action="store_true", help="on Linux, and for the CPU")
    options = parser.parse_args()
    if options.memory:
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 16)
    return not all([measure(options, each == "autocast") for each in options.precisions])  # noqa: C419  all are to run


if __name__ == "__main__":
    sys.exit(main())
