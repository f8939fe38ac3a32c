"""The manual's code runs, its figures are the recorded ones, and the quickstart works."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.__main__ import NAMES
from benchmarks.report import with_table
from tests.backends import has_gpu

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for block in CODE.findall(text):
        exec(block, {})
    links = re.findall(r"\]\(([\w./]+)[#)]", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", NAMES)
def test_the_table_of_figures_is_made_from_the_json(name):
    page = (ROOT / "docs/speed.md").read_text(encoding="utf-8")
    results = json.loads((ROOT / f"docs/speed/{name}.json").read_text(encoding="utf-8"))
    assert results["gpu"] in page
    assert with_table(page, name, results) == page


def test_the_quickstart(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "fit.png"
    monkeypatch.setattr(sys, "argv", ["quickstart.py", "--out", str(picture)])
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert f"Running on the {'GPU' if has_gpu() else 'CPU'}" in output
    before, after = map(float, re.search(r"from (\S+) to (\S+)\. ", output).groups())
    assert before < 0.1
    assert after > 0.98
    assert Image.open(picture).width > 1000


def test_the_bilateral_example(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "slices.png"
    small = [] if has_gpu() else ["--side", "16", "--steps", "25"]
    monkeypatch.setattr(sys, "argv", ["train_bilateral.py", "--out", str(picture), *small])
    runpy.run_path(str(ROOT / "examples/train_bilateral.py"), run_name="__main__")
    noisy, untrained, trained = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
    assert trained > max(noisy, untrained) + 5
    assert Image.open(picture).width > 1000


def test_the_aliasing_example(tmp_path, monkeypatch):
    picture = tmp_path / "rings.png"
    monkeypatch.setattr(sys, "argv", ["aliasing.py", "--out", str(picture)])
    example = runpy.run_path(str(ROOT / "examples/aliasing.py"), run_name="__main__")
    assert Image.open(picture).width > 1000
    # The corner's rings are too fine for the small picture, so all that shows there is false.
    plain, filtered = (
        example["shrink"](example["rings"](), flag)[:20, :20] for flag in (False, True)
    )
    assert np.std(filtered) < 0.02 < 0.2 < np.std(plain)
