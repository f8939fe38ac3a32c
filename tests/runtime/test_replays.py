"""A plan that is replayed for new numbers is the plan that would have been made for them."""

import random
from functools import partial

import numpy as np
import pytest

import cupyops as co
from cupyops.runtime import plans, replay
from cupyops.runtime.batches import describe_folded
from cupyops.runtime.functions import OPERATORS, split_arguments
from cupyops.runtime.plans import for_any_size
from cupyops.runtime.spec import Spec, dense
from cupyops.runtime.symbols import deferred, least, most, where
from tests import backends
from tests.conformance.cases import NEEDED, SHAPE
from tests.images import noise, noise_pair
from tests.kernels.nvrtc import TARGETS


@pytest.fixture
def traces(monkeypatch):
    """The source of each replay that is written from now on."""
    sources = []

    def recording(source, *scopes):
        sources.append(source)
        exec(source, *scopes)

    monkeypatch.setattr(replay, "exec", recording, raising=False)
    return sources


def described(forms, options, operator, stacked):
    """The arrays and launches of a training step, as plain data."""
    specs = [Spec(*form, stacked=stacked) for form in forms]
    wrt = (0, *operator.untiled)
    passes = [describe_folded(operator.forward, specs, options, wrt)]
    outputs = [spec._replace(stacked=stacked) for spec in passes[0].outputs]
    if operator.backward:
        kept = outputs if operator.keeps_result else outputs[1:]
        passes.append(describe_folded(operator.backward, [*specs, outputs[0], *kept], options, wrt))
    else:
        transposed = operator.transpose(specs[0].single.shape, options)
        passes.append(describe_folded(operator.forward, outputs, transposed, ()))
    return tuple((p.outputs, p.scratch(), tuple(p.cuda(TARGETS[90]))) for p in passes)


def random_call(function, pick, layout, stacked):
    def side():
        return pick.choice([pick.randint(12, 40), pick.randint(12, 3000)])

    if function is co.crop_resize:
        return random_crops(pick, side, layout.endswith("C"), "N" not in layout, stacked)
    if "scan" in OPERATORS[function].options._fields:
        operator, _, options = split_arguments(function, (0, NEEDED["scan"]), {})
        batch = [pick.randint(1, 40) for _ in layout[2:]]
        return [dense((*batch, *SHAPE[2:]), "float32")[:3]], options, operator, stacked
    if function is co.bilateral_grid:
        return random_grids(pick, side, layout.replace("D", "").replace("CW", "CHW"), stacked)
    lengths = {"N": pick.randint(1, 9), "T": pick.randint(1, 3), "C": pick.choice([1, 3, 3, 5])}
    shape = [pick.randint(1, 4)] * stacked + [lengths.get(c) or side() for c in layout]

    def image():
        order = pick.sample(range(len(shape)), len(shape)) if pick.random() < 0.2 else None
        return dense(shape, "float32", order)[:3]

    spatial = len(layout.strip("NTC"))
    ssim = {
        "data_range": pick.uniform(1, 300),
        "k1": pick.uniform(0.01, 0.1),
        "sigma": pick.uniform(1, 2),
    }
    options = {
        "resize": {"size": [side() for _ in range(spatial)], "antialias": pick.random() < 0.5},
        "ssim": ssim,
        "l1_ssim_loss": ssim | {"ssim_weight": pick.random(), "mask": 1},
        "ms_ssim": ssim | {"weights": (pick.random(), 0.5), "window": 5},
        "psnr": {"data_range": (-1, ssim["data_range"]), "mask": 1},
        "mode_seeking_loss": {"eps": pick.random()},
    }.get(function.__name__, {"radius": (2,)})
    if function is not co.mode_seeking_loss:
        options["layout"] = layout
    operator, _, options = split_arguments(function, OPERATORS[function].inputs, options)
    sigmas = [dense([1] * stacked, "float32")[:3]] * operator.parameters
    return [*[image() for _ in range(operator.images)], *sigmas], options, operator, stacked


def random_grids(pick, side, layout, stacked):
    lengths = {"N": pick.randint(1, 9), "T": pick.randint(1, 3), "C": 3}
    shape = [pick.randint(1, 4)] * stacked + [lengths.get(c) or side() for c in layout]
    grid = (*shape[:-3], 12, *[pick.randint(1, 32) for _ in range(3)])
    operator, _, options = split_arguments(co.bilateral_grid, (0, 0), {"layout": layout})
    return [dense(each, "float32")[:3] for each in (shape, grid)], options, operator, stacked


def random_crops(pick, side, channels_last, listed, stacked):
    """The boxes are on the GPU. A list is planned as its first image."""
    count, stack = pick.randint(1, 300), [pick.randint(1, 4)] * stacked
    layout = ("" if listed else "N") + ("HWC" if channels_last else "CHW")
    shape = [{"N": count, "C": 3}.get(letter) or side() for letter in layout]
    forms = [dense((*stack, *shape), "float32")[:3], dense((*stack, count, 4), "int64")[:3]]
    options = {"size": side(), "boxes": (), "mean": pick.random(), "layout": layout}
    operator, _, options = split_arguments(co.crop_resize, [[0] * count if listed else 0], options)
    totals = tuple(pick.randint(10**4, 10**8) for _ in range(3)) if listed else None
    return forms, options._replace(totals=totals), operator, stacked


@pytest.mark.sweep(10)
@pytest.mark.parametrize("function", OPERATORS, ids=lambda function: function.__name__)
@pytest.mark.parametrize(
    ("layout", "stacked"), [("NCHW", 0), ("NTHWC", 0), ("CDHW", 1), ("NCW", 1)]
)
def test_a_replay_is_the_plan_itself(function, layout, stacked, traces):
    pick, replayed = random.Random(0), for_any_size(described)
    for _ in range(100):
        call = random_call(function, pick, layout, stacked)
        assert replayed(*call) == described(*call)
    assert len(traces) < 100


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y, i: co.resize(x, (np.int64(40 + i), 45 + i), mode="bicubic"),
        lambda x, y, i: co.resize(x, scale_factor=0.4 + i / 100, mode="nearest"),
        lambda x, y, i: co.value_and_grad(
            co.l1_ssim_loss, x, y, ssim_weight=i / 50, data_range=1 + i
        ),
        lambda x, y, i: co.value_and_grad(co.ms_ssim, x, y, window=3, weights=(0.5, 0.1 + i / 50)),
        lambda x, y, i: co.crop_resize([x, y[:, i:]], 9 + i, boxes=[(0, i, 9, 7)] * 2, mean=i / 50),
        lambda x, y, i: co.bilateral(x, 1 + i / 100, 0.1 + i / 100, radius=2),
        lambda x, y, i: co.value_and_grad(co.mode_seeking_loss, x, y, x, y, eps=i / 100),
        lambda x, y, i: co.value_and_grad(co.psnr, x, y, data_range=(-i, 2)),
        lambda x, y, i: co.bilateral_grid(x, x.reshape(-1)[:144].reshape(6, 2, 3, 4), guide=y[0]),
    ],
    ids=[
        "size",
        "scale_factor",
        "l1_ssim_loss",
        "ms_ssim",
        "list",
        "bilateral",
        "mode_seeking_loss",
        "psnr",
        "bilateral_grid",
    ],
)
def test_new_sizes_and_numbers_are_not_planned(emulator, monkeypatch, traces, call):
    backend = backends.on_emulator(emulator, monkeypatch)
    for i in range(12):
        if i == 4:
            traces.clear()
        images = noise_pair((2, 17 + i, 33 - i))
        actual, expected = call(*map(backend.put, images), i), call(*images, i)
        if isinstance(actual, tuple):
            actual, expected = actual[1][0], expected[1][0]
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
    assert not traces


def test_a_replay_still_checks(emulator, monkeypatch):
    put = backends.on_emulator(emulator, monkeypatch).put
    for side in (20, 21, 22):
        x = put(noise((side, side + 1)))
        co.l1_ssim_loss(x, x, padding="valid", ssim_weight=1 / side)
    with pytest.raises(ValueError, match="x is 9 by 23 pixels, so no whole window=11 fits"):
        co.l1_ssim_loss(x[:9], x[:9], padding="valid", ssim_weight=0.5)
    with pytest.raises(ValueError, match=r"x has shape \(22, 23\) and y has shape \(21, 23\)"):
        co.l1_ssim_loss(x, x[1:], padding="valid", ssim_weight=0.5)
    for weight in (1.5, float("nan")):
        with pytest.raises(ValueError, match=f"ssim_weight={weight} must lie between 0 and 1"):
            co.l1_ssim_loss(x, x, padding="valid", ssim_weight=weight)


def test_a_replayed_warning_names_the_new_shape(emulator, monkeypatch):
    put = backends.on_emulator(emulator, monkeypatch).put
    for side in (7, 8, 9):
        with pytest.warns(UserWarning, match=rf"\(1, 2, 3, {side}, 6\)"):
            co.resize(put(noise((1, 2, 3, side, 6))), 4, mode="nearest")


PLANNERS = {
    "arithmetic": lambda a, b: (-a // 3 + b % 5, (a << 2) / (abs(b) + 1), 7 - a, b**2, (a + 0) * 1),
    "choices": lambda a, b: (least(a, b), most(a, 3), where((a > b) & (b != 2), a, b)),
    "branches": lambda a, b: (a, max(a, b)) if a % 2 else sorted([a, b, 4])[1],
    "real numbers": lambda a, b: (np.arange(a).sum(), {0: "none"}.get(b), f"{a:3}", float(b)),
    "calls": lambda a, b: (deferred(divmod)(a, 3)[1], partial(max, a, b).args, a.bit_length()),
    "a guarded division": lambda a, b: a // b if b else None,
}


@pytest.mark.parametrize("planner", PLANNERS.values(), ids=PLANNERS)
def test_any_python_is_replayed_rightly(planner):
    pick, replayed = random.Random(1), for_any_size(lambda forms, options: planner(*options))
    for _ in range(300):
        numbers = pick.randint(0, 9), pick.randint(-3, 3)
        assert replayed([], numbers) == planner(*numbers)


def test_no_value_enters_the_source(traces):
    replayed = for_any_size(lambda forms, options: (options[0] * options[1], options[2]))
    for n in (86421, 86422):
        assert replayed([], (n, 97531, "a user's words")) == (n * 97531, "a user's words")
    assert not any(text in source for text in ("8642", "97531", "words") for source in traces)


def test_a_symbol_that_is_kept_in_a_closure_cannot_be_used():
    replayed = for_any_size(lambda forms, options: lambda: options[0] + 1)
    assert replayed([], (1,))() == 2
    with pytest.raises(RuntimeError, match="closure"):
        replayed([], (2,))()


def test_the_classes_are_bounded(monkeypatch, traces):
    monkeypatch.setattr(plans, "_MOST_CLASSES", 4)
    replayed = for_any_size(lambda forms, options: int(options[0]))
    assert [replayed([], (n,)) for n in range(10)] == [*range(10)]
    traces.clear()
    assert replayed([], (1,)) == 1
    assert traces
