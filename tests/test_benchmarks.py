"""The benchmarks use the package's insides, and CI runs only one of them."""

from support import ROOT, python


def test_every_benchmark_can_be_imported():
    folder = ROOT / "benchmarks"
    names = [file.stem for file in folder.glob("*.py") if '__name__ == "__main__"' in file.read_text()]
    done = python("-c", f"import {', '.join(names)}", cwd=folder)
    assert done.returncode == 0, done.stderr
