"""Measures verdicts, lines, workarounds and repros on the corpus. Exits with 1 if any is wrong.

A script that passes under this torch and processor has no bug here, whatever its label. Patches and repros are tried
with plain Python.
"""

import argparse
import functools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import build_precompiled_headers, workplace

CORPUS = Path(__file__).parent.parent / "corpus"
LABELS = json.loads((CORPUS / "labels.json").read_text())
STEPS = ("run", "analyze", "minify")
HARMLESS = {"rounding", "unspecified"}
RIGHT = {"bug": {"bug"}, "benign": HARMLESS, "debatable": HARMLESS | {"bug"}, "passes": HARMLESS | {"identical"}}
EXIT_STATUS = {"bug": 1, "inconclusive": 3}
MOST_LINES, MOST_OPS, MOST_ELEMENTS = 60, 12, 1024

# Runs a script, and prints the most operators and the largest input of any graph that would go to Inductor.
MEASURE = """
import atexit, runpy, sys, torch
ops, elements, real = [0], [0], torch.compile
def count(module, inputs):
    ops.append(sum(node.op.startswith("call") for node in module.graph.nodes))
    elements.extend(each.numel() for each in inputs if isinstance(each, torch.Tensor))
    return module.forward
def counted(model=None, *, backend="inductor", mode=None, options=None, **rest):
    return real(model, backend=count if backend == "inductor" else "eager", **rest)
torch.compile = counted
atexit.register(lambda: print("\\nSIZE", max(ops), max(elements)))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def plain(place, *words, **variables):
    place.forget_graphs()
    # Each process would otherwise try out the processor's vector instructions again. The build flags stay the same.
    return place.python(*words, TORCHINDUCTOR_VEC_ISA_OK="1", **variables)


def size_of(place, script):
    found = re.search(r"^SIZE (\d+) (\d+)", plain(place, "-c", MEASURE, script).output, re.M)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def fault_of_line(place, case):
    source = place.finding()["source"] or {}
    is_right = Path(source.get("file", "")).name == "program.py" and source["line"] in case["lines"]
    return "" if is_right else f"{source.get('line')}, not {case['lines']}"


def fault_of_workaround(place, case):
    (folder := place.folder / "patched").mkdir()
    original = Path(shutil.copy(place.folder / "program.py", folder)).read_text()
    if subprocess.run(["git", "apply", "../out/workaround.patch"], cwd=folder, capture_output=True).returncode:
        return "there is no patch that applies"
    checks = {line for line in original.splitlines() if "assert_close" in line and "compile" not in line}
    if not checks <= set((folder / "program.py").read_text().splitlines()):
        return "the patch changes the script's own check"
    if plain(place, "patched/program.py").status:
        return "the patched script still fails"
    if case["stage"] != "dynamo" and not size_of(place, "patched/program.py")[0]:
        return "nothing is compiled any more"
    return ""


def fault_of_repro(place):
    if not (place.folder / "out/repro/repro.py").exists():
        return "none was written"
    repro = shutil.copytree(place.folder / "out/repro", place.folder / "moved") / "repro.py"
    text = repro.read_text()
    if "import torchverdict" in text or len(re.findall(r"\b[ra]tol=0(?:\.0)?\s*[,)]", text)) > 1:
        return "it needs torchverdict, or would fail on rounding too"
    if not re.search(r"^AssertionError", plain(place, repro).output, re.M):
        return "it does not fail its assertion"
    if plain(place, repro, TORCHDYNAMO_DISABLE="1").status:
        return "it fails with compilation off too"
    lines, (ops, elements) = len(text.splitlines()), size_of(place, repro)
    is_small = lines <= MOST_LINES and ops <= MOST_OPS and elements <= MOST_ELEMENTS
    return "" if is_small else f"{lines} lines, and {ops} ops on up to {elements} elements"


def score(cache, rerun, name, last_step):
    """The verdict, and for each check that applies what is wrong, if anything."""
    case, steps = LABELS[name], STEPS[: STEPS.index(last_step) + 1]
    with workplace(CORPUS / f"{name}.py") as place:
        shutil.copytree(cache, place.folder / "cache")
        label = case["label"] if plain(place, "program.py").status else "passes"
        status = plain(place, "-m", "torchverdict", "run", "--out", "out", "program.py").status
        report = place.report()
        is_right = report["verdict"] in RIGHT[label] and status == EXIT_STATUS.get(report["verdict"], 0)
        faults = {"verdict": "" if is_right else f"it is {label}, and the exit status {status}. {report['summary']}"}
        if "analyze" in steps and label == "bug" and is_right:
            plain(place, "-m", "torchverdict", "analyze", "out", rerun)
            faults |= {"line": fault_of_line(place, case)} if case["lines"] else {}
            faults["workaround"] = fault_of_workaround(place, case)
        if "minify" in steps and label == "bug" and is_right:
            plain(place, "-m", "torchverdict", "minify", "out", rerun)
            faults["repro"] = fault_of_repro(place)
    return report["verdict"], faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--upto", choices=STEPS, default="run", help="the last command to try on each bug")
    parser.add_argument(
        "--quick", action="store_true", help="only the varied few that CI runs, each as far as labelled"
    )
    parser.add_argument("--no-rerun", action="store_true", help="give analyze and minify only the saved cases")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases to run at once")
    options = parser.parse_args()
    if unknown := set(options.names) - LABELS.keys():
        parser.error(f"the corpus has no {min(unknown)}")
    names = [name for name in options.names or LABELS if "quick" in LABELS[name] or not options.quick]
    steps = [LABELS[name]["quick"] if options.quick else options.upto for name in names]
    tried, right = Counter(), Counter()
    with ThreadPoolExecutor(options.jobs) as pool, tempfile.TemporaryDirectory() as cache:
        build_precompiled_headers(keep_cache_in=cache)
        scores = pool.map(
            functools.partial(score, cache, "--no-rerun" if options.no_rerun else "--rerun"), names, steps
        )
        for name, (verdict, faults) in zip(names, scores, strict=True):
            tried.update(faults.keys())
            right.update(check for check, fault in faults.items() if not fault)
            wrong = "; ".join(f"WRONG {check}: {fault}" for check, fault in faults.items() if fault)
            print(f"{name:36}{verdict:14}{wrong}".rstrip(), flush=True)
    print(", ".join(f"{check} {right[check]} of {tried[check]}" for check in tried))
    return right != tried


if __name__ == "__main__":
    sys.exit(main())
