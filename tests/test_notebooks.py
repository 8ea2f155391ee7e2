"""Runs the notebooks at a small size. They install the project, so use a spare environment."""

import importlib.metadata
import os
import re

import pytest
from photos import write_classes
from support import ROOT

ALLOWED = bool(os.environ.get("KERAS_FC_RUN_NOTEBOOKS"))
pytestmark = [
    pytest.mark.notebook,
    pytest.mark.skipif(not ALLOWED, reason="needs KERAS_FC_RUN_NOTEBOOKS=1"),
]


def colab_versions():
    names = ("keras", "tensorflow", "numpy", "scipy", "scikit-learn", "pillow")
    return [importlib.metadata.version(name) for name in names]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/notebooks/*")), ids=lambda p: p.stem)
def test_notebook_runs_plots_and_leaves_colabs_versions(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    form = {
        "REPOSITORY": ROOT.as_uri(),
        "DATA": str(write_classes(tmp_path / "photos")),
        "NETWORK": "resnet50",
        "OPTIONS": {"weights": None, "image_size": 32, "epochs": 0},
        "EPOCHS": 1,
        "TRAINING_DIGITS": 100,
        "TEST_DIGITS": 100,
    }
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        for name, value in form.items():
            cell.source = re.sub(rf"(?m)^{name} = .*# @param.*", f"{name} = {value!r}", cell.source)
    before = colab_versions()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.findall(r".*(?:Deprecation|Future)Warning.*", printed)
    assert colab_versions() == before
