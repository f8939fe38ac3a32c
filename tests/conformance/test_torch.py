"""Every operator under each of torch's modes gives the array API's values and gradients."""

import copy
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import cupyops.torch
from tests import backends
from tests.conformance.cases import CASES, SHAPE, WITH_LINEAR, assert_same

every_case = pytest.mark.parametrize("case", WITH_LINEAR, ids=str)


@pytest.fixture
def device(backend, request, monkeypatch):
    """The torch device that goes with the array API's backend."""
    if backend.name == "emulated":
        backends.emulate_tensors(request.getfixturevalue("emulator"), monkeypatch)
    return "cuda" if backend.name == "cuda" else "cpu"


def check(backend, device, case, run, seed=0, shape=SHAPE):
    """`run(inputs, upstream)` gives the result and the gradients."""
    inputs = case.inputs(seed, shape)
    upstream, expected = case.expected(backend, inputs)
    *inputs, upstream = (torch.tensor(each, device=device) for each in (*inputs, upstream))
    assert_same([t.detach().cpu().numpy() for t in run(inputs, upstream)], expected)


def through_autograd(function):
    def run(inputs, upstream):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, upstream)

    return run


def through_func(function):
    def run(inputs, upstream):
        def loss(*inputs):
            result = function(*inputs)
            return (result * upstream).sum(), result

        gradients, result = torch.func.grad(loss, (*range(len(inputs)),), has_aux=True)(*inputs)
        return result, *gradients

    return run


def checkpointed(function, reentrant):
    def run(inputs, upstream):
        leaves = [tensor.requires_grad_() for tensor in inputs]
        result = checkpoint(function, *leaves, use_reentrant=reentrant)
        result.backward(upstream)
        return result, *[leaf.grad for leaf in leaves]

    return run


def second_of_a_batch(run_batch):
    def run(inputs, upstream):
        stacks = [torch.stack([0.7 * tensor, tensor]) for tensor in (*inputs, upstream)]
        return [each[1] for each in run_batch(stacks[:-1], stacks[-1])]

    return run


WAYS = {
    "eager": through_autograd,
    "func.grad": through_func,
    "vmap of grad": lambda f: second_of_a_batch(torch.vmap(through_func(f))),
    "grad of vmap": lambda f: second_of_a_batch(through_autograd(torch.vmap(f))),
    "checkpoint": lambda f: checkpointed(f, reentrant=False),
    "reentrant checkpoint": lambda f: checkpointed(f, reentrant=True),
}


@pytest.mark.sweep(12)
@every_case
@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients(backend, device, case, way):
    check(backend, device, case, WAYS[way](case.in_front_end(cupyops.torch)))


@pytest.mark.sweep(4)
@every_case
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_to_one_graph(backend, device, case, dynamic):
    torch.compiler.reset()
    function = case.in_front_end(cupyops.torch)
    # Inductor builds C++ for the CPU, which takes long and would not touch our operator.
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=compiler)
    check(backend, device, case, through_autograd(compiled), shape=(4, 3, 20, 24))
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        check(backend, device, case, through_autograd(compiled), shape=(5, 3, 23, 19))


@pytest.mark.gpu
@every_case
def test_reduce_overhead(case):
    torch.compiler.reset()
    function = case.in_front_end(cupyops.torch)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # a warm-up, the capture, and replays
        torch.compiler.cudagraph_mark_step_begin()
        check(backends.on_gpu(), "cuda", case, through_autograd(compiled), seed)


@pytest.mark.gpu
@every_case
def test_a_captured_step_replays_on_new_data(case):
    step = through_autograd(case.in_front_end(cupyops.torch))

    def run(inputs, upstream):
        static = [torch.ones_like(tensor) for tensor in inputs]
        step(static, upstream)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = step(static, upstream)
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return outputs

    check(backends.on_gpu(), "cuda", case, run)


@pytest.mark.gpu
@every_case
def test_a_side_stream_behind_a_long_kernel(case, cupy):
    step = through_autograd(case.in_front_end(cupyops.torch))

    def run(inputs, upstream):
        late = [torch.ones_like(tensor) for tensor in inputs]
        torch.cuda.synchronize()
        before = cupy.get_default_memory_pool().total_bytes()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step(late, upstream)
            torch.cuda._sleep(1_000_000_000)
            for target, source in zip(late, inputs, strict=True):
                target.copy_(source)
            outputs = step(late, upstream)
            assert not stream.query()
        stream.synchronize()
        assert cupy.get_default_memory_pool().total_bytes() == before
        return outputs

    check(backends.on_gpu(), "cuda", case, run)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "cupyops":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


@pytest.mark.sweep(3)
@every_case
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(case, place):
    function = case.in_front_end(cupyops.torch)
    leaves = [torch.tensor(each, device=place, requires_grad=True) for each in case.inputs()]
    with Recorder() as recorder:
        torch.autograd.grad(function(*leaves).sum(), leaves)
    assert len(recorder.calls) == 2
    for (operator, arguments), training in zip(recorder.calls, (True, False), strict=True):
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, wanted=training: t.detach().requires_grad_(wanted and t.is_floating_point()),
            arguments,
        )
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_is_not_supported_raises(case):
    function = case.in_front_end(cupyops.torch)
    x, *rest = map(torch.tensor, case.inputs())
    first = torch.func.grad(lambda x: function(x, *rest).square().sum())
    second = torch.func.grad(lambda x: first(x).square().sum())
    if case.operator.transpose:
        assert second(x).any()
        assert torch.equal(torch.func.jvp(function, (x,), (2 * x,))[1], function(2 * x))
    else:
        with pytest.raises(NotImplementedError, match="jvp"):
            torch.func.jvp(lambda x: function(x, *rest), (x,), (x,))
        with pytest.raises(NotImplementedError, match="no second derivative"):
            second(x)


# Each module's arguments, the number of its inputs, and their axes.
MODULES = {
    "SSIM": ((), 2, 4),
    "L1SSIMLoss": ((), 2, 4),
    "MSSSIM": ((), 2, 4),
    "Resize": (((5, 6),), 1, 4),
    "CropResize": (((5, 6),), 1, 4),
    "ModeSeekingLoss": ((1e-3,), 4, 4),
    "BilateralFilter2d": ((1, 0.8, 0.5), 1, 4),
    "BilateralFilter3d": ((1, 0.8, 0.6, 0.5), 1, 5),
    "JointBilateralFilter2d": ((1, 0.8, 0.5), 2, 4),
    "JointBilateralFilter3d": ((1, 0.8, 0.6, 0.5), 2, 5),
}


def is_module(name):
    value = getattr(cupyops.torch, name)
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


@pytest.mark.parametrize("name", [*filter(is_module, cupyops.torch.__all__)])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_module_survives_copying_pickling_and_moving(name, place):
    arguments, count, axes = MODULES[name]
    module = getattr(cupyops.torch, name)(*arguments)
    inputs = torch.rand(
        count, 2, 1, *[170 if name == "MSSSIM" else 12] * (axes - 2), dtype=torch.float64
    )
    expected = module(*inputs)
    torch.save(module, stored := io.BytesIO())
    stored.seek(0)
    for twin in (copy.deepcopy(module), torch.load(stored, weights_only=False)):
        result = twin.to(place, torch.float64)(*inputs.to(place))
        torch.testing.assert_close(result.cpu(), expected)
        assert result.requires_grad == expected.requires_grad
