"""The manual's code runs, its figures are the recorded ones, and the examples work."""

import configparser
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from PIL import Image

import cupyops as co
from benchmarks import headlines, recorded, report
from benchmarks.__main__ import NAMES
from tests.backends import has_gpu

ROOT = Path(__file__).parents[1]
IN_CHECKOUT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# The manual's shell commands, each of which a test below runs, with smaller sizes.
QUICKSTART = ".venv/bin/python examples/quickstart.py"
PRINT_TABLE = "python -m benchmarks.report ssim"
FILTER_ZARR = "python examples/filter_zarr.py"
SOLVE_ZARR = f"{FILTER_ZARR} --tv"


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for each, code in found if each == language]


def run(command, *arguments):
    """Return the output of one of the manual's Python commands, with further arguments."""
    words = [sys.executable, *shlex.split(command)[1:], *arguments]
    return subprocess.check_output(words, text=True, cwd=ROOT, env=IN_CHECKOUT)


def trainers(example):
    """Stand in for the names in gsplat's and 3DGS's trainers, with the first example's tensors."""
    render, photo = example["render"], example["photos"][:1] / 255
    return {
        "self": SimpleNamespace(post_processing_module=SimpleNamespace(grids=example["grids"])),
        "frame_idcs": [1],
        "rgb": render,
        "colors": render,
        "pixels": photo,
        "masks": example["mask"],
        "cfg": SimpleNamespace(ssim_lambda=0.2),
        "image": render[0].permute(2, 0, 1),
        "gt_image": photo[0].permute(2, 0, 1),
        "opt": SimpleNamespace(lambda_dssim=0.2),
        "viewpoint_cam": SimpleNamespace(uid=1),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page):
    """A block with imports stands alone, and one without goes on from the block before it."""
    names = {}
    for block in blocks(page, "python"):
        if re.search(r"^(import|from) ", block, re.MULTILINE):
            names = {}
        elif page.name == "splatting.md":
            names |= trainers(names)
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_left_out_and_links_resolve(page):
    """Blocks of text hold formulas. MkDocs checks the anchors too, but does not read the README."""
    text = page.read_text(encoding="utf-8")
    assert 2 * sum(len(blocks(page, each)) for each in ("python", "sh", "text")) == text.count(
        "```"
    )
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_shell_command_is_run():
    """Installing needs the network, so of pip's commands only the extras are checked here."""
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    readme = PAGES[0].read_text(encoding="utf-8").splitlines()
    run_by_ci = next(line for line in readme if "-m pytest" in line)
    assert run_by_ci in lines
    assert "grep -m 1 -e '-m pytest' README.md" in (ROOT / ".ci/run").read_text(encoding="utf-8")

    commands = {part.strip() for line in lines for part in line.split("#")[0].split("&&")}
    commands -= {part.strip() for part in run_by_ci.split("&&")}
    installs = {command for command in commands if "pip install" in command}
    assert commands - installs == {QUICKSTART, PRINT_TABLE, FILTER_ZARR, SOLVE_ZARR}

    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    for command in installs:
        (extras,) = re.findall(r'"\.\[(.*?)\]"', command)
        assert set(extras.split(",")) <= set(setup["options.extras_require"])


@pytest.mark.parametrize("page", report.PAGES)
def test_the_tables_of_figures_are_made_from_the_recorded_results(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert report.with_tables(page, text) == text, "run python -m benchmarks.report"


def test_every_headline_names_recorded_cases():
    races = [each for each in vars(headlines).values() if isinstance(each, headlines.Race)]
    assert [race.job for race in races if not race.cases().all] == []


def test_the_results_are_from_the_card_that_the_manual_names():
    assert all("H100" in recorded.load(name)["gpu"] for name in NAMES)


def test_figures_are_read_from_what_the_scripts_print(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "FOLDER", tmp_path)
    (tmp_path / "cliffs.txt").write_text(
        "| input | `ssim` | `resize` |\n|---|---|---|\n| window 63 | 1.7; **11.1** |  |\n"
    )
    (tmp_path / "solvers.txt").write_text("| tv | 50 in 1,200.5 ms; 200 in 3.0 ms |\n")
    assert recorded.cliff("window 63", "ssim", "resize").values == [11.1]
    assert recorded.printed("solvers", "| tv | * in # ms").values == [1200.5]
    assert str(recorded.printed("first_calls", "solve: #")) == recorded.MISSING
    assert str(recorded.Figure([2.5, 3]).over_hosts(1, 2)) == "2.5 to 3× (1 to 3 over hosts)"


def test_a_full_table_is_printed():
    output = run(PRINT_TABLE)
    assert all(case["name"] in output for case in recorded.load("ssim")["cases"])
    assert all(report.table(recorded.load(name)) for name in NAMES)


def test_the_readmes_picture(tmp_path):
    runpy.run_path(str(ROOT / "docs/picture.py"))["draw"](tmp_path / "picture.jpg", side=16)
    assert Image.open(tmp_path / "picture.jpg").size == Image.open(ROOT / "docs/picture.jpg").size


def test_the_quickstart(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "fit.png"
    monkeypatch.setattr(sys, "argv", ["quickstart.py", "--out", str(picture)])
    runpy.run_path(str(ROOT / QUICKSTART.split()[1]), run_name="__main__")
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
    output = run(FILTER_ZARR, "--out", tmp_path, *small, *(["--gpu"] if has_gpu() else []))
    before, after = map(float, re.findall(r"(\S+) dB", output))
    assert after > before + 8
    noisy, smooth = (zarr.open_array(tmp_path / f"{n}.zarr")[:] for n in ("noisy", "smooth"))
    expected = co.bilateral(noisy, 1.5, 0.3, radius=1, layout="DHW")
    np.testing.assert_allclose(smooth, expected, rtol=0, atol=1e-6)


def test_the_zarr_example_with_a_solve(tmp_path):
    small = ["--shape", "48", "24", "24", "--chunk", "24", "--memory", "4000"]
    output = run(SOLVE_ZARR, "--out", tmp_path, *small, *(["--gpu"] if has_gpu() else []))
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
    if name == "learned_weights":  # on the CPU, it trains for a third of its steps
        (cell,) = (cell for cell in notebook.cells if '("cpu", 32, 4, 120)' in cell.source)
        cell.source = cell.source.replace('("cpu", 32, 4, 120)', '("cpu", 32, 4, 40)')
    NotebookClient(notebook).execute(env=IN_CHECKOUT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
