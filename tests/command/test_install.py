"""The package works once installed, away from the checkout, and the README's examples give their verdicts."""

import shutil
import subprocess
import sysconfig

import pytest
import torch
from support import ROOT, command, python, write


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    python("-m", "build", "--wheel", "--no-isolation", cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed(package, source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python("-m", "venv", "--without-pip", "venv", cwd=tmp_path, check=True)
    interpreter = tmp_path / "venv" / "bin" / "python"
    # Lends torch and pip. Python reads no .pth file in that folder, so the checkout itself stays out of reach.
    write(next(tmp_path.glob("venv/lib/*/site-packages")), "lent.pth", sysconfig.get_paths()["purelib"])
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([interpreter, "-m", "pip", "install", *options, package(source)], check=True, capture_output=True)
    shutil.rmtree(source)
    program = """
        import torch, torchverdict
        print(torchverdict.__file__)
        torch.compile(torch.sin, backend="eager")(torch.ones(2))
    """
    write(tmp_path, "program.py", program)
    done = subprocess.run(
        [interpreter.with_name("torchverdict"), "run", "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    location, verdict = done.stdout.splitlines()[:2]
    assert (done.returncode, location.startswith(str(tmp_path / "venv")), verdict.split()[0]) == (0, True, "IDENTICAL")


def test_the_harmless_example(tmp_path):
    done = command("run", ROOT / "examples" / "harmless.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("\n") <= 10) == (0, True)
    if "the assertion that failed" not in done.stdout:
        pytest.skip("this torch or processor does not show the mismatch")
    assert done.stdout.split()[0] == "ROUNDING"


def test_the_miscompile_that_a_tolerance_misses(tmp_path):
    done = command("run", ROOT / "examples" / "miscompile.py", cwd=tmp_path)
    loses_alpha = torch.compile(lambda x: torch.add(x @ x, x.t().contiguous(), alpha=0.5))(torch.eye(2))[0, 0] == 2
    assert done.stdout.startswith(f"assert_close passes\n{'BUG' if loses_alpha else 'ROUNDING'}")
