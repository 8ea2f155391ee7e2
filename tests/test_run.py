"""`run.py` keeps an environment only if the project's Python made it."""

import subprocess
import sys

import pytest

import run

VERSION = (run.ROOT / ".python-version").read_text().strip()


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """The commands that `run.py` starts, which are recorded and not run."""
    started = []
    monkeypatch.setattr(subprocess, "call", lambda command, **_: started.append(command) or 0)
    monkeypatch.setattr(run, "ENVIRONMENT", tmp_path)
    monkeypatch.setattr(run, "PYTHON", tmp_path / "python")
    monkeypatch.setattr(run, "get_uv", lambda: "uv")
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(sys, "argv", ["run.py", "example", "--steps", "1"])
    return started


@pytest.mark.parametrize(
    ("settings", "has_python", "is_kept"),
    [
        (f"version = {VERSION}.1", True, True),
        (f"version_info = {VERSION}", True, True),
        (f"version = {VERSION}.1", False, False),
        (f"version = {VERSION}0.1", True, False),
        ("version = 3.11.2", True, False),
    ],
)
def test_another_pythons_environment_is_made_again(commands, settings, has_python, is_kept):
    (run.ENVIRONMENT / "pyvenv.cfg").write_text(f"home = /usr/bin\n{settings}\n")
    if has_python:
        run.PYTHON.touch()
    assert run.main() == 0
    assert [command[1] for command in commands[:-1]] == (["pip"] if is_kept else ["venv", "pip"])
    assert commands[-1][-2:] == ["--steps", "1"]


@pytest.mark.parametrize(
    ("backend", "has_gpu", "extra"),
    [
        ("", False, "tensorflow"),
        ("", True, "tensorflow-cuda"),
        ("jax", True, "jax-cuda"),
        ("torch", True, "torch"),
    ],
)
def test_the_back_end_is_installed_for_the_device(commands, monkeypatch, backend, has_gpu, extra):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("shutil.which", lambda name: has_gpu)
    run.main()
    assert commands[-2][-1].endswith(f"[{extra},examples]")


def test_an_unknown_back_end_installs_nothing(commands, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "pytorch")
    with pytest.raises(SystemExit, match="Received: 'pytorch'"):
        run.main()
    assert commands == []
