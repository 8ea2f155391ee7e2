"""Set up a virtual environment in .venv, and run the example or the tests in it.

    python run.py example [options of examples/mnist.py]
    python run.py test [options of pytest]

Any Python 3 can start this. The environment has the Python of .python-version, which uv finds or
downloads. Set KERAS_BACKEND to jax or torch for a back end other than TensorFlow.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
UV_FOLDER = ROOT / ".uv"
BACKENDS = ("tensorflow", "jax", "torch")
TASKS = {
    "example": ("examples", [str(ROOT / "examples" / "mnist.py")]),
    "test": ("test", ["-m", "pytest", "--numprocesses=2"]),
}


def call(failure: str, *command: object) -> None:
    if subprocess.call([str(part) for part in command]):
        sys.exit(f"error: {failure}")


def get_uv() -> Path:
    """Returns the project's own copy of uv, which pip installs the first time."""
    uv = UV_FOLDER / "bin" / ("uv.exe" if os.name == "nt" else "uv")
    if not uv.exists():
        install = ["-m", "pip", "install", "--quiet", "--upgrade", "--target", UV_FOLDER, "uv"]
        call("Could not install uv. This needs pip and a network.", sys.executable, *install)
    return uv


def environment_has_python(version: str) -> bool:
    settings = ENVIRONMENT / "pyvenv.cfg"
    if not (PYTHON.exists() and settings.exists()):
        return False
    pattern = rf"(?m)^version(_info)? = {re.escape(version)}\b"
    return bool(re.search(pattern, settings.read_text(encoding="utf-8")))


def backend_extra(backend: str) -> str:
    """PyTorch's usual build has CUDA already. The others have an extra for it."""
    has_cuda = sys.platform == "linux" and shutil.which("nvidia-smi")
    return f"{backend}-cuda" if has_cuda and backend != "torch" else backend


def set_up(extras: str) -> None:
    uv = get_uv()
    version = (ROOT / ".python-version").read_text().strip()
    if not environment_has_python(version):
        create = ["venv", "--quiet", "--clear", "--python", version, ENVIRONMENT]
        call(f"Could not make an environment with Python {version}.", uv, *create)
    install = ["pip", "install", "--python", PYTHON, "--editable", f"{ROOT}[{extras}]"]
    call(f"Could not install keras_fc[{extras}].", uv, *install)


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    task, *options = sys.argv[1:]
    backend = os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend not in BACKENDS:
        sys.exit(f"error: KERAS_BACKEND must be one of {BACKENDS}. Received: {backend!r}")
    # TensorFlow leaves its fast kernels off on many CPUs that gain from them.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # uv installs no bytecode, so without a cache each process would compile the back end again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    extra, command = TASKS[task]
    set_up(f"{backend_extra(backend)},{extra}")
    return subprocess.call([str(PYTHON), *command, *options], cwd=ROOT if task == "test" else None)


if __name__ == "__main__":
    sys.exit(main())
