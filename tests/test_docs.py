"""The manual's code runs, its figures are the recorded ones, and the quickstart works."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from PIL import Image

import cupyops as co
from benchmarks.__main__ import NAMES
from benchmarks.report import with_table
from tests.backends import has_gpu

ROOT = Path(__file__).parents[1]
IN_CHECKOUT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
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


def test_the_deconvolution_of_a_stack(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "stack.png"
    small = ["--device", "cuda"] if has_gpu() else ["--shape", "10", "24", "24"]
    monkeypatch.setattr(sys, "argv", ["deconvolve_stack.py", "--out", str(picture), *small])
    runpy.run_path(str(ROOT / "examples/deconvolve_stack.py"), run_name="__main__")
    observed, *restored = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
    assert len(restored) == 2
    assert min(restored) > observed + 1
    assert Image.open(picture).width > 1000


def test_the_bilateral_example(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "slices.png"
    small = [] if has_gpu() else ["--side", "16", "--steps", "25"]
    monkeypatch.setattr(sys, "argv", ["train_bilateral.py", "--out", str(picture), *small])
    runpy.run_path(str(ROOT / "examples/train_bilateral.py"), run_name="__main__")
    noisy, untrained, trained = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
    assert trained > max(noisy, untrained) + 5
    assert Image.open(picture).width > 1000


def test_the_gaussians_example(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "gaussians.png"
    small = [] if has_gpu() else ["--side", "48", "--gaussians", "300", "--steps", "80"]
    monkeypatch.setattr(sys, "argv", ["fit_gaussians.py", "--out", str(picture), *small])
    runpy.run_path(str(ROOT / "examples/fit_gaussians.py"), run_name="__main__")
    ours, plain, no_grids = map(float, re.findall(r"ms a step, (\S+) dB", capsys.readouterr().out))
    assert ours > 18
    assert ours == pytest.approx(plain, abs=0.5)
    assert ours > no_grids + 2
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


def test_the_sheet_of_augmented_photographs(tmp_path, monkeypatch):
    picture, device = tmp_path / "sheet.png", "cuda" if has_gpu() else "cpu"
    monkeypatch.setattr(sys, "argv", ["augment.py", "--out", str(picture), "--device", device])
    runpy.run_path(str(ROOT / "examples/augment.py"), run_name="__main__")
    crops = np.array(Image.open(picture)).reshape(4, 192, 7, 192, 3).swapaxes(1, 2)
    assert len({crop.tobytes() for row in crops for crop in row}) == 28


def test_the_inverse_problems_example(tmp_path, monkeypatch, capsys):
    size = ["--device", "cuda"] if has_gpu() else ["--side", "64"]
    monkeypatch.setattr(sys, "argv", ["inverse_problems.py", "--out", str(tmp_path), *size])
    runpy.run_path(str(ROOT / "examples/inverse_problems.py"), run_name="__main__")
    lines = re.findall(r"(\w+): converged .* (\S+) dB to (\S+) dB", capsys.readouterr().out)
    assert len(lines) == 5
    for name, before, after in lines:
        assert float(after) > float(before) + 1
        assert Image.open(tmp_path / f"{name}.png").width > 1000


def test_the_zarr_example(tmp_path):
    small = ["--shape", "40", "48", "48", "--chunk", "16", "--memory", "4000"]
    command = [sys.executable, ROOT / "examples/filter_zarr.py", "--out", tmp_path, *small]
    output = subprocess.check_output(command + ["--gpu"] * has_gpu(), text=True, env=IN_CHECKOUT)
    before, after = map(float, re.findall(r"(\S+) dB", output))
    assert after > before + 8
    noisy, smooth = (zarr.open_array(tmp_path / f"{n}.zarr")[:] for n in ("noisy", "smooth"))
    expected = co.bilateral(noisy, 1.5, 0.3, radius=1, layout="DHW")
    np.testing.assert_allclose(smooth, expected, rtol=0, atol=1e-6)


def test_the_zarr_example_with_a_solve(tmp_path):
    small = ["--tv", "--shape", "48", "24", "24", "--chunk", "24", "--memory", "4000"]
    command = [sys.executable, ROOT / "examples/filter_zarr.py", "--out", tmp_path, *small]
    output = subprocess.check_output(command + ["--gpu"] * has_gpu(), text=True, env=IN_CHECKOUT)
    before, after = map(float, re.findall(r"(\S+) dB", output))
    assert after > before + 8
    assert "in 2 chunks" in output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["noisy.zarr", "smooth.zarr"]


@pytest.mark.parametrize(
    ("name", "pictures"),
    [("tour", 4), ("one_array", 0), ("solvers", 4), ("ct", 2), ("mri", 1), ("learned_weights", 1)],
)
def test_a_notebook(name, pictures):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", 4)
    NotebookClient(notebook).execute(env=IN_CHECKOUT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
