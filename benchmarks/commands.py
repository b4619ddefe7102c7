"""Runs whole commands with a compile cache of their own, and measures them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Finished:
    seconds: float
    # Of the largest single process.
    peak_megabytes: float
    status: int
    output: str


class Workplace:
    """A folder with program.py and an empty compile cache."""

    def __init__(self, folder, script):
        self.folder = folder
        shutil.copyfile(script, folder / "program.py")

    def forget_graphs(self):
        """Keeps compiled kernels. A cached graph could carry a bug from one program to the next."""
        for name in ("fxgraph", "aotautograd"):
            shutil.rmtree(self.folder / "cache" / name, ignore_errors=True)

    def python(self, *words, **variables):
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache")} | variables
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            command = [sys.executable, *map(str, words)]
            process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
            peak = 0
            while process.poll() is None:
                peak = max(peak, *map(_peak_kilobytes, _family_of(process.pid)))
                time.sleep(0.1)
            seconds = time.perf_counter() - start
            log.seek(0)
            return Finished(seconds, peak / 1024, process.returncode, log.read())

    def torchverdict(self, *words):
        done = self.python("-m", "torchverdict", *words)
        if done.status not in (0, 1, 3):
            sys.exit(done.output)
        return done

    def report(self):
        return json.loads((self.folder / "out" / "report.json").read_text())

    def finding(self):
        return next(iter(self.report()["findings"]), None)


@contextlib.contextmanager
def workplace(script, also=()):
    with tempfile.TemporaryDirectory() as folder:
        for file in also:
            shutil.copy(file, folder)
        yield Workplace(Path(folder), script)


def build_precompiled_headers(keep_cache_in=None):
    """They live outside the cache, are built once on a machine, and would be charged to whatever ran first.

    The cache that this leaves has Inductor's probes of the processor, which take ten seconds.
    """
    compile_with = "torch.compile(lambda x: x.sin(), options={{'cpp.simdlen': {}}})(torch.ones(99))"
    with workplace(__file__) as place:
        place.python("-c", f"import torch; {compile_with.format(None)}; {compile_with.format(1)}")
        if keep_cache_in:
            shutil.copytree(place.folder / "cache", keep_cache_in, dirs_exist_ok=True)


def _family_of(process):
    yield process
    for file in Path(f"/proc/{process}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in file.read_text().split():
                yield from _family_of(child)


def _peak_kilobytes(process):
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{process}/status").read_text()
        if "python" in status.split()[1]:
            return int(status.split("VmHWM:")[1].split()[0])
    return 0
