"""Runs the Python in the README and the docs, a page's blocks in one namespace."""

import re

import numpy as np
import pytest
import support

import keras_fc

PAGES = [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))]
# A comment before a block limits it to one back end, or with "elsewhere" leaves it to other tests.
BLOCK = re.compile(r"(?:<!-- runs (?:on )?(\w+) -->\n)?```python\n(.*?)```", re.DOTALL)


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for where, code in found if where in ("", support.BACKEND)]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in blocks(page):
        exec(code, namespace)
    model = namespace["model"]
    inputs = np.random.default_rng(0).uniform(0, 3, (6, *model.input_shape[1:]))
    answers = model.predict(inputs.astype(model.inputs[0].dtype), verbose=0)
    plain = keras_fc.strip(model).predict(inputs.astype(model.inputs[0].dtype), verbose=0)
    assert np.ptp(answers, axis=0).max() > 0
    np.testing.assert_allclose(plain, answers, atol=1e-5, equal_nan=False)


@pytest.mark.release
@pytest.mark.parametrize("interface", support.INTERFACES)
def test_the_custom_loop_trains_as_the_oracle_does(interface):
    _, loop = blocks(support.ROOT / "docs" / "custom-loops.md")
    model = support.regularized(interface)
    batches = [(x, y.astype("int32")) for x, y in support.batches(*support.data(), 4)]
    weights, _ = support.expected_after(model, batches)
    given = {"model": model, "batches": batches, "optimizer": model.optimizer}
    exec(loop, {**given, "task_loss": model.loss})
    support.assert_weights(model, weights)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
