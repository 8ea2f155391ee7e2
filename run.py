"""Set up a virtual environment in .venv, and run the example or the tests in it.

    python run.py example [options of examples/mnist.py]
    python run.py test [options of pytest]

Set KERAS_BACKEND to jax or torch for a back end other than TensorFlow.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "example": ("examples", [str(ROOT / "examples" / "mnist.py")]),
    "test": ("test", ["-m", "pytest", "--numprocesses=2"]),
}


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in TASKS:
        sys.exit(__doc__)
    extra, command = TASKS[arguments[0]]
    backend = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if backend == "tensorflow" and sys.platform == "linux" and shutil.which("nvidia-smi"):
        backend = "tensorflow-cuda"
    # TensorFlow leaves its fast kernels off on many CPUs that gain from them.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

    requirements = f"{backend},{extra}"
    installed = ENVIRONMENT / f"installed-{requirements}"
    if not installed.exists() or installed.read_bytes() != (ROOT / "setup.cfg").read_bytes():
        venv.create(ENVIRONMENT, with_pip=True)
        install = [str(PYTHON), "-m", "pip", "install", "--editable", f"{ROOT}[{requirements}]"]
        if failure := subprocess.call(install):
            return failure
        shutil.copyfile(ROOT / "setup.cfg", installed)
    folder = ROOT if arguments[0] == "test" else None
    return subprocess.call([str(PYTHON), *command, *arguments[1:]], cwd=folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
