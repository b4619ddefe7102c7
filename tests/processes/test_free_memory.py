"""The host's free memory is the least of what the system and a container's limit leave."""

from types import SimpleNamespace

import psutil
import pytest

from torchverdict.tape import free_memory


@pytest.fixture
def root(monkeypatch, tmp_path):
    """An empty file system, on a machine with 9000 free bytes."""
    monkeypatch.setattr(free_memory, "Path", lambda *parts: tmp_path.joinpath(*(each.lstrip("/") for each in parts)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    return tmp_path


def test_a_system_without_the_files_of_linux_knows_its_memory(root, monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", False)
    monkeypatch.delattr(psutil.Process, "rlimit", raising=False)
    assert free_memory.available() == 9000


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "5000", "memory.current": "4000"}, 1230),
        ({"memory.max": "max", "memory.current": "4000"}, 9000),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "4000"}, 1230),
        ({"memory/memory.limit_in_bytes": "9223372036854771712", "memory/memory.usage_in_bytes": "4000"}, 9000),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_is_free(root, files, expected):
    for name, number in files.items():
        (file := root / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{number}\n")
    file.with_name("memory.stat").write_text("active_anon 7\ninactive_file 200\nactive_file 30\ntotal_active_file 30\n")
    assert free_memory.available() == expected
