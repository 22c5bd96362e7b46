import ctypes
import errno
import os
import shutil
from pathlib import Path

import numba
import pytest
import torch

import fusednorm
from fusednorm.kernels.cpu import build, disk
from helpers import run_python


def answer(out):
    out[0] = 42


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gets a small kernel as a new process would, runs it, and says whether it had to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    disk._say_once.cache_clear()

    say_once = disk._say_once

    def start():
        build._builds.pop("answer_test", None)
        said, out = [], ctypes.c_int64()
        monkeypatch.setattr(disk, "_say_once", lambda message: said.append(message) or say_once(message))
        address = build.compile_function(answer, (numba.types.CPointer(numba.int64),), "test")
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.addressof(out))
        assert out.value == 42
        return any("is compiling" in message for message in said)

    return start


def test_a_cold_compile_is_cached(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    shutil.rmtree(tmp_path)
    assert compiles()


def test_compiling_is_announced_once(tmp_path):
    program = "import torch, fusednorm\nfor dtype in [torch.half, torch.half, torch.float]:\n"
    program += "  fusednorm.var(torch.ones(3, dtype=dtype))"
    lines = run_python("-c", program, NUMBA_CACHE_DIR=str(tmp_path)).stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("fusednorm is compiling its CPU kernels")


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:900] + b"?" + data[901:]]
)
def test_a_damaged_entry_is_rebuilt(compiles, tmp_path, damage):
    compiles()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def refuse_writes(monkeypatch, code, under):
    write = Path.write_bytes

    def write_part(path, data):
        if not path.is_relative_to(under):
            return write(path, data)
        write(path, data[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_part)


def test_a_full_disk_costs_only_the_compile(compiles, tmp_path, monkeypatch, caplog):
    refuse_writes(monkeypatch, errno.ENOSPC, tmp_path)
    assert [compiles(), compiles()] == [True, True]
    assert not list(tmp_path.rglob("*.*")) and caplog.text.count("No space left") == 1


def test_a_cache_that_can_only_be_read_gives_hits_whatever_its_dates(compiles, tmp_path, monkeypatch):
    image, home, umask = tmp_path / "image", tmp_path / "home", os.umask(0o022)
    monkeypatch.setattr(disk, "_folders", lambda: [image, home])
    try:
        compiles()
    finally:
        os.umask(umask)
    (path,) = image.iterdir()
    assert path.stat().st_mode & 0o044 == 0o044, "other users must be able to read it"
    os.utime(path, (0, 0))
    refuse_writes(monkeypatch, errno.EROFS, image)
    assert not compiles() and not home.exists()
    path.unlink()
    assert [compiles(), compiles()] == [True, False] and len(list(home.iterdir())) == 1


def test_the_key_covers_every_source_that_the_kernels_import_and_the_processor(tmp_path, monkeypatch):
    shutil.copytree(disk._HERE.parent, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(disk, "_HERE", tmp_path / "kernels" / "cpu")
    keys = [disk._fingerprint()]
    for name in "contracts.py", "layout.py", "cpu/vector.py":
        with (tmp_path / "kernels" / name).open("a") as file:
            file.write("# Comments do not count.\n")
        assert disk._fingerprint() == keys[-1]
        with (tmp_path / "kernels" / name).open("a") as file:
            file.write("pass")
        keys.append(disk._fingerprint())
    codegen = type(disk.cpu_target.target_context.codegen())
    monkeypatch.setattr(codegen, "magic_tuple", lambda _: ("x86_64-unknown-linux-gnu", "another", "+avx2"))
    assert keys[0] == disk.FINGERPRINT and len({*keys, disk._fingerprint()}) == 5


def test_another_process_runs_the_cached_kernels_in_silence(cpu):
    fusednorm.var(torch.tensor([1.0, 2.0, 6.0]))
    done = run_python("-c", "import torch, fusednorm; print(fusednorm.var(torch.tensor([1., 2., 6.])).item())")
    assert done.stdout == "7.0\n" and "compiling" not in done.stderr
