"""Tokens and passwords reach no file of a run directory, and a rerun still gets them. All of them are made up."""

import dataclasses
import os
import re
import stat
import sys

import pytest
from support import command, flat, write

from torchverdict import redaction
from torchverdict.results import Ending, Report, Stop
from torchverdict.rundir import secret_store
from torchverdict.rundir.directory import RunDirectory

TOKEN = "hf_" + "MadeUp12" * 4


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch, tmp_path):
    monkeypatch.setattr(redaction, "_learned", set())
    monkeypatch.setattr(secret_store, "_in_this_process", {})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.mark.parametrize(
    ("words", "secret"),
    [
        (["--hf-token", "abc"], "abc"),
        (["--hub_token=a b"], "a b"),
        (["--password", "-x$y!"], "-x$y!"),
        (["--dbPassword", "123456"], "123456"),
        (["--wandb-key", "0f3a9c77e1"], "0f3a9c77e1"),
        (["+logger.wandb.api_key=word"], "word"),
        (["env", "AWS_SECRET_ACCESS_KEY=a/b+c"], "a/b+c"),
        (["--db", "postgresql://me:p@ss@db.example/x"], "p@ss"),
        (["postgres://me:a/b+c=@db.example/x"], "a/b+c="),
        (["--slack-webhook-url", "https://chat.example/T0/B0/abc"], "https://chat.example/T0/B0/abc"),
        (["--repo=https://oauth123@git.example/x.git"], "oauth123"),
        (["https://data.example/x?v=2&X-Amz-Signature=f00d&y=1"], "f00d"),
        (["--config", '{"lr": 1, "api_key": "two words"}'], "two words"),
        (["--header", "Authorization: Bearer abc"], "abc"),
        (["bash", "-c", "python train.py --token 'a b' --lr 1"], "a b"),
        (["-t", TOKEN], TOKEN),
    ],
)
def test_a_secret_is_taken_out_of_a_command_and_can_be_put_back(words, secret):
    hidden = redaction.with_placeholders(words, secrets := {})
    assert list(secrets.values()) == [secret]
    assert [secret_store.filled_in(word, secrets) for word in hidden] == words


@pytest.mark.parametrize(
    "line",
    [
        "--max-tokens 512 --tokenizer gpt2 --pad-token <pad> --eos_token=</s> --token-file t.txt",
        "--use-auth-token --lr 3 --hf-token=None --sort-key eval/loss --label_key=labels --key-dim 64",
        "https://data.example:8080/x?key=train ssh://git@git.example/x --revision 0f3a9c77e1",
        "https://data.example:8080/model@main --name sk-learn-style-baseline-model",
    ],
)
def test_ordinary_arguments_stay(line):
    assert redaction.with_placeholders(line.split(), {}) == line.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("token = sample(logits, key=lambda each: each.key)", None),
        ('pad_token = "<|endoftext|>"; key = "hidden_states"', None),
        ('url = f"https://{user}:{password}@db.example/?token={token}"', None),
        (f'login("{TOKEN}")', 'login("<secret>")'),
        ('os.environ["WANDB_API_KEY"] = "0f3a9c77e1"', 'os.environ["WANDB_API_KEY"] = "<secret>"'),
        ("401 for https://me:pw@db.example/x", "401 for https://me:<secret>@db.example/x"),
    ],
)
def test_prose_and_source_lose_only_their_secrets(text, expected):
    assert redaction.redacted(text) == (expected or text)


def test_a_variables_secret_is_found_under_any_name_and_when_it_is_cut_short(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "long-and-made-up-value")
    assert redaction.with_placeholders(["-t", "long-and-made-up-value"], {}) == ["-t", "${TORCHVERDICT_SECRET_1}"]
    assert redaction.redacted("KeyError: 'long-and-made-u...") == "KeyError: '<secret>..."


def test_a_password_that_is_also_a_word_of_the_format_damages_nothing(tmp_path):
    report = Report(cwd="/home/exception", ending=Ending(Stop.EXCEPTION, "wrong password exception"))
    secret_store.record_command(report, ["train.py", "--password", "exception"], {})
    RunDirectory(tmp_path).write_report(report)
    saved = RunDirectory(tmp_path).read_report()
    assert (saved.cwd, saved.ending) == ("/home/exception", Ending(Stop.EXCEPTION, "wrong password <secret>"))


def test_only_the_same_command_gets_the_stored_secrets(tmp_path, monkeypatch):
    secret_store.record_command(report := Report(), ["train.py", "--token", "abc"], {"OMP_X": "ftp://a:def@b"})
    secret_store._in_this_process.clear()
    (file,) = (tmp_path / "state/torchverdict/secrets").iterdir()
    assert (stat.S_IMODE(file.stat().st_mode), list(secret_store.secrets_of(report).values())) == (
        0o600,
        ["abc", "def"],
    )
    changed = dataclasses.replace(report, command=["upload.py", *report.command[1:]])
    monkeypatch.setenv("TORCHVERDICT_SECRET_2", "mine")
    assert list(secret_store.secrets_of(changed).values()) == [None, "mine"]


PROGRAM = """\
import os, sys, torch

def backend(graph, _):
    return lambda *inputs: [each * 2 for each in graph(*inputs)]

assert len(sys.argv[2]) == 11 and len(os.environ["ACCELERATE_STORE"]) == 29
torch.compile(lambda x, label: x.sin(), backend=backend)(torch.ones(3), sys.argv[2])
raise OSError(f"{sys.argv} {os.environ['ACCELERATE_STORE']} {os.environ['HF_TOKEN']}")
"""


def tokens_in(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.name: found for each in files if (found := re.findall(rb"MADEUP\w*", each.read_bytes()))}


@pytest.mark.parametrize("launcher", [[], ["env", "NAME=1", sys.executable]], ids=["a script", "a command"])
def test_no_file_holds_a_secret_and_a_rerun_gets_them(tmp_path, launcher):
    write(tmp_path, "train.py", PROGRAM)
    given = os.environ | {"HF_TOKEN": "MADEUP_variable", "ACCELERATE_STORE": "s3://me:MADEUP_url@store.test"}
    words = [*launcher, "train.py", "--hf-token", "MADEUP_word", "--api-key=MADEUP_option"]
    assert command("run", "--out", "out", *words, cwd=tmp_path, env=given).returncode == 1
    if launcher:
        elsewhere = os.environ | {"XDG_STATE_HOME": str(tmp_path / "other")}
        refused = command("analyze", "out", "--rerun", cwd=tmp_path, env=elsewhere)
        assert (refused.returncode, "set TORCHVERDICT_SECRET_1 and" in refused.stderr) == (2, True)
    else:
        assert "Place train.py:7" in flat(command("analyze", "out", "--rerun", cwd=tmp_path).stdout)
    for form in ("html", "issue", "details"):
        command("report", "out", f"--{form}", "-o", f"out/shown.{form}", cwd=tmp_path)
    assert tokens_in(tmp_path / "out") == {}
