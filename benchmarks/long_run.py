"""A 1,000-step training loop under `run`: its wall time over the plain script's, and its memory as it goes."""

import re
import sys
import tempfile
from pathlib import Path

from commands import build_precompiled_headers, workplace

TARGET = 1.1
PROGRAM = """\
import re, torch
from torch import nn

torch.manual_seed(0)
blocks = (nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(3))
model = nn.Sequential(*blocks, nn.Linear(256, 10))
fast, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters(), 1e-4)
for step in range(1, 1001):
    nn.functional.cross_entropy(fast(torch.randn(512, 256)), torch.randint(10, (512,))).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 200 == 0:
        print("resident", int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def main():
    build_precompiled_headers()
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "loop.py")).write_text(PROGRAM)
        with workplace(script) as place:
            plain = place.python("program.py", THP_MEM_ALLOC_ENABLE="1")
        with workplace(script) as place:
            watched = place.torchverdict("run", "--out", "out", "program.py")
            report = place.report()
    for label, done in (("plain", plain), ("run", watched)):
        print(
            f"{label:6}{done.seconds:7.1f} s; MB every 200 steps:", *re.findall(r"^resident (\d+)", done.output, re.M)
        )
    ratio = watched.seconds / plain.seconds
    print(f"{ratio:.2f} times; {report['verdict']}, {report['regions'][0]['calls_checked']} calls checked")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
