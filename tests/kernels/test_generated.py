"""The generated kernels compile for every supported GPU, and keep their wide accesses."""

import re
from itertools import groupby

import numpy as np
import pytest

from cupyops import proximal as px
from cupyops.compiler import structure
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.primal_dual import PockChambolle
from tests.emulator.device import Emulator
from tests.kernels import nvrtc
from tests.proximal.graphs import RandomGraph, graph_p, launches_of

IMAGE = px.Variable((1000, 1200))


def compiled(compiler, programs, target=90, dtype="float32"):
    kernels = {launch.kernel for launch in launches_of(programs, dtype)}
    return [nvrtc.compile_kernel(compiler, kernel, target) for kernel in kernels]


def both_ways(expression):
    graph = px.CompGraph(expression)
    return [graph._forward, graph._adjoint]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", nvrtc.TARGETS)
def test_every_target(compiler, target):
    programs = both_ways(graph_p(2000, np.random.default_rng(0)))
    programs += [px.group_norm1(IMAGE, [1])._program(None), px.poisson_norm(IMAGE, 1)._program(())]
    programs.append(px.nuclear_norm(px.Variable((300, 400, 3, 3)))._program(None))
    assert [used.static_shared_bytes for used in compiled(compiler, programs, target)] == [0] * 6


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph(compiler, seed):
    expression = RandomGraph(seed, (1, 2, 3, 37, 300, 640), 200_000).expression
    for used in compiled(compiler, both_ways(expression), dtype=["float32", "float64"][seed % 2]):
        assert used.registers <= 128


@pytest.mark.parametrize(
    "expression", [graph_p(2000, np.random.default_rng(0)), px.grad(IMAGE), 2 * IMAGE], ids=range(3)
)
def test_the_compiler_widens_loads_and_stores(compiler, expression):
    for used in compiled(compiler, both_ways(expression)):
        assert re.search(r"ld.global\S*.v[24]", used.ptx)
        assert re.search(r"st.global\S*.v[24]", used.ptx)
        assert used.spilled_bytes == 0


@pytest.mark.parametrize(
    "function",
    [px.group_norm1(px.grad(IMAGE), [2]), px.huber(IMAGE, 1), px.norm1(IMAGE)],
    ids=range(3),
)
def test_a_proximal_step_has_wide_loads_and_stores(compiler, function):
    (used,) = compiled(compiler, [function._program(None)])
    assert re.search(r"ld.global\S*.v4", used.ptx)
    assert re.search(r"st.global\S*.v4", used.ptx)


@pytest.mark.parametrize(("solver", "target"), [("pc", 90), ("admm", 75)])
def test_a_solver(compiler, monkeypatch, solver, target):
    programs, make = [], Machine.program
    monkeypatch.setattr(
        Machine, "program", lambda *a, **k: programs.append(make(*a, **k)) or programs[-1]
    )
    x = px.Variable((300, 400))
    fit = px.poisson_norm(x, np.ones(x.shape)) + px.huber(px.subsample(x, 2), 1)
    px.Problem(fit + px.tv(x) + px.norm1(x)).solve(solver, max_iters=2)
    assert {"iterate", "check"} <= {program.name for program in programs}
    assert {used.spilled_bytes for used in compiled(compiler, programs, target)} == {0}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", nvrtc.TARGETS)
def test_tiles_fit_every_target(compiler, target):
    x, limits = px.Variable((1000, 1200, 3)), nvrtc.TARGETS[target]
    priors = px.tgv(x, 1, 2, 2) if target in (75, 90) else [px.tv(x, 2)]
    model = Model([px.sum_squares(x - 1), *priors])
    iterate, check = PockChambolle(
        model, Machine(Emulator(None, limits), "float32")
    ).engine.bindings
    for binding in (iterate, check):
        launch, tiling = binding.lowered.outline[0], binding.lowered.tiling
        used = nvrtc.compile_kernel(compiler, launch.kernel, target)
        assert launch.shared_bytes + used.static_shared_bytes <= limits.shared_per_block
        assert used.registers * launch.threads * tiling.resident <= 2**16
        assert binding is check or used.spilled_bytes <= 64


def denoising_of(shape, limits):
    """The bindings of an iteration and of a check."""
    x = px.Variable(shape)
    model = Model([px.sum_squares(x - np.ones(shape, "float32")), px.tv(x)])
    return PockChambolle(model, Machine(Emulator(None, limits), "float32")).engine.bindings


@pytest.mark.sweep(2)
@pytest.mark.parametrize("target", nvrtc.TARGETS)
def test_a_volume_streams_on_every_target(compiler, target):
    limits = nvrtc.TARGETS[target]
    iterate, check = denoising_of((200, 210, 220), limits)
    assert iterate.depth > 2
    for binding in (iterate, check):
        launch, tiling = binding.lowered.outline[0], binding.lowered.tiling
        used = nvrtc.compile_kernel(compiler, launch.kernel, target)
        assert tiling.stream == 0
        assert limits.fitting(launch.shared_bytes) >= tiling.resident
        assert used.registers * launch.threads * tiling.resident <= 2**16
        assert binding is check or used.spilled_bytes <= 3 * 32  # as a step is compiled thrice


def test_a_stream_with_64_bit_indices_hardly_spills(compiler, monkeypatch):
    monkeypatch.setattr(structure, "index_type", lambda largest: "int64")
    iterate, _ = denoising_of((24, 400, 400), nvrtc.TARGETS[90])
    kernel = iterate.lowered.outline[0].kernel
    assert ("Index", "int64") in kernel.settings
    assert iterate.lowered.tiling.stream == 0
    assert nvrtc.compile_kernel(compiler, kernel, 90).spilled_bytes <= 3 * 32


def test_volumes_of_a_like_size_share_their_streams():
    plans = [denoising_of(shape, nvrtc.TARGETS[90]) for shape in ((128,) * 3, (97, 150, 131))]
    for first, second in zip(*plans, strict=True):
        assert first.lowered.outline[0].kernel == second.lowered.outline[0].kernel
        assert first.lowered.tiling.axes[0].owned != second.lowered.tiling.axes[0].owned


def test_a_tile_asks_for_all_its_pixels_at_once(compiler):
    """A mask gives each pixel a division. No load may wait for one, or for a branch."""
    x = px.Variable((1000, 1200, 3))
    mask = np.ones((*x.shape[:2], 1), "float32")
    model = Model([px.sum_squares(mask * (x - np.ones(x.shape))), px.tv(x, 2)])
    machine = Machine(Emulator(None, nvrtc.TARGETS[90]), "float32")
    iterate, _ = PockChambolle(model, machine).engine.bindings
    ptx = nvrtc.compile_kernel(compiler, iterate.lowered.outline[0].kernel, 90).ptx
    instructions = re.findall(r"\b(ld\.global\S*32|div\.rn|rcp\.rn|bra)\b", ptx)
    runs = [kind for kind, _ in groupby(each[:2] for each in instructions)]
    assert runs.count("ld") == 2  # for the tiles that meet no border, and for the rest
