"""The one description of an operator, from which every front end works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cupyops.runtime.aliases import AnyOptions, ArrayLike, FrontArray, PublicFunction
from cupyops.runtime.kernel import Limits
from cupyops.runtime.spec import Spec
from cupyops.runtime.steps import Step

# The indices, in rising order, of the inputs whose gradients are wanted.
Wrt = tuple[int, ...]

# A range of indices for each axis.
Region = tuple[range, ...]


class Batch(NamedTuple):
    """An input whose first `axes` axes a pass's launches step through as one."""

    array: Spec
    axes: int


class Pass(NamedTuple):
    """One checked forward or backward computation, described before any data is touched.

    The shapes of `outputs` and `scratch()` follow from the inputs' shapes and the options alone.
    `scratch` is a function so that a compiler's symbolic sizes never meet the planning in it.
    `cpu` maps the inputs to the outputs' values, in any type and order of memory.
    `cuda` plans the steps that fill the outputs.

    A forward pass `saves_gradients` if its first saved arrays are the gradients but for a factor.
    The backward launches then read no input and need no scratch, and may write over those arrays.
    `doubts` are warnings for each call, about arguments that are allowed but probably a mistake.
    `batches` has one for each of the first inputs. The rest are saved arrays, which must be dense.
    """

    outputs: tuple[Spec, ...]
    scratch: Callable[[], tuple[Spec, ...]]
    cpu: Callable[..., Sequence[np.ndarray]]
    cuda: Callable[[Limits], Sequence[Step]]
    saves_gradients: bool = False
    doubts: Sequence[str] = ()
    batches: Sequence[Batch] = ()

    def arrays_for(self, steps: Sequence[Step], inputs: int) -> tuple[Spec, ...]:
        """Return the outputs, and the scratch up to the last array that these steps use."""
        used = [slot + 1 - inputs for each in steps for slot in each.arrays if slot is not None]
        count = max(used, default=0) - len(self.outputs)
        return (*self.outputs, *self.scratch()[:count]) if count > 0 else self.outputs


Describe = Callable[[Sequence[Spec], AnyOptions, Wrt], Pass]

# `read(i, wait)` gives the values of an operator's parameter i. It gives None if they are on a GPU
# and `wait` is false, or if they cannot be had, as in a compiler or during a graph's capture.
Read = Callable[[int, bool], Sequence[float] | None]

# `stage(shapes, stack, values, apart, options)` checks what no plan can, and gives arrays of
# numbers for an `Upload`. `shapes` has a row for the batch or for each array of a list, without the
# `stack`. `values` are the later inputs, or None where the host cannot see one. `apart` has the
# indices of the inputs that are on the host while the pass runs on a GPU.
Stage = Callable[
    [np.ndarray, tuple[int, ...], Sequence[np.ndarray | None], Sequence[int], AnyOptions],
    list[np.ndarray],
]


class WithOptional(NamedTuple):
    """The operator that takes one more input after the images, such as a mask or a guide.

    `shape` gives that input's shape with as many axes as the images have, from the inputs and the
    options. An input that is called "mask" has no gradient.
    """

    operator: "Operator"
    shape: Callable[[Sequence[Spec], AnyOptions], tuple[int, ...]]

    @property
    def name(self) -> str:
        return self.operator.inputs[self.operator.images - 1]


class Numbered(NamedTuple):
    """The operator that reads the options `names` from one more input, which has no gradient.

    That is for compiled programs, in which a new value of an option would mean a new program.
    `stand_ins(options, known)` gives the options to go with it, from the values that the host
    knows. It gives None if one is not allowed.
    """

    operator: "Operator"
    names: tuple[str, ...]
    stand_ins: Callable[[AnyOptions, dict[str, float]], AnyOptions]


class Mean(NamedTuple):
    """The mean of `factor * function(**options) + offset`, where that function gives a map.

    The map lacks the same margin at both ends of an axis. If the mean is `weighted`, a mask weights
    it, and an empty one makes it 0. A `logarithmic` one is taken over each image, and its base-10
    logarithm then stands for that image's map.
    """

    function: PublicFunction
    options: AnyOptions
    factor: float = 1
    offset: float = 0
    weighted: bool = True
    logarithmic: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """The description of an operator: its passes, and what else a front end may ask of it.

    `forward` checks the inputs and options. Its outputs are the result, then as many `extras` as
    the options ask for, which are further results with no gradient, and then the arrays saved for
    the gradients in `wrt`. `tidy` brings options from the forms that users write into a plan's.

    `region` gives the part of the images that a part of the result needs, and is None if the
    operator cannot be tiled. Of the inputs in `untiled`, which share only their batch axes with the
    images, a part needs all that belongs to its images. `tile` is for an operator that must know
    where the part lies: it gives the pass and the options that compute the part from its region.
    Results that are no maps have a list of `means` each, and are their sum. A linear operator with
    no regions may have blocks: `block(options, source, target)` gives the options for the map from
    a range of the input's first axis after the batch, to a range of the result's.

    An operator has one of `backward` and `transpose`. `backward` takes the inputs, the result's
    upstream gradient, the result if `keeps_result`, and the saved arrays. Its outputs are the
    gradients. A linear operator, of one input, has `transpose` instead. From the input's shape and
    the options, that gives the options under which `forward` is the transpose, so derivatives of
    any order follow.

    The last `parameters` inputs are a few numbers each, and may stay on the host. Before any plan
    is looked up, `settle` checks those that it can read, and fills in the options they decide.

    The launches of one that `needs_dense` read only inputs in C order, aligned to 16 bytes. `owner`
    gives an object that the options stand for, and that must live as long as a backward pass may
    follow. Its arrays may change between calls.

    One with a `stage` may take a list for its first input (see lists.py), and then arrays of
    integers that may be absent or on the host. `split` sorts its public function's arguments into
    those inputs and its options, where `listed` is the list's length or 0, `images` is how many
    arrays the first input has, and `given` names the later ones.
    """

    name: str
    inputs: tuple[str, ...]
    options: Any  # a NamedTuple class, whose fields are the public function's other parameters
    forward: Describe
    region: Callable[[Sequence[Spec], AnyOptions, Region], Region] | None
    backward: Describe | None = None
    transpose: Callable[[tuple[int, ...], AnyOptions], AnyOptions] | None = None
    keeps_result: bool = False
    parameters: int = 0
    settle: Callable[[AnyOptions, Read], AnyOptions] | None = None
    tile: Callable[[Sequence[Spec], AnyOptions, Region], tuple[Describe, AnyOptions]] | None = None
    untiled: tuple[int, ...] = ()
    means: Callable[[AnyOptions], list[list[Mean]]] = lambda options: []
    block: Callable[[AnyOptions, range, range], AnyOptions] | None = None
    extras: Callable[[AnyOptions], int] | None = None
    tidy: Callable[[AnyOptions], AnyOptions] | None = None
    optional: WithOptional | None = None
    numbered: Numbered | None = None
    needs_dense: bool = False
    owner: Callable[[AnyOptions], object] | None = None
    split: Callable[..., tuple[Sequence[ArrayLike], AnyOptions]] | None = None
    stage: Stage | None = None

    def listed(self, options: AnyOptions) -> int:
        """Return the length of the list that is a call's first input, or 0 if that is an array."""
        return options.listed if self.stage else 0

    def names(self, options: AnyOptions) -> Sequence[str]:
        """Return the name of each of a call's inputs."""
        if not self.stage:
            return self.inputs
        each = [f"{self.inputs[0]}[{i}]" for i in range(options.listed)]
        return [*(each or self.inputs), *options.given.split()]

    def count(self, options: AnyOptions) -> int:
        """Return the number of a call's inputs."""
        if not self.stage:
            return len(self.inputs)
        return int(options.images) + len(options.given.split())

    def on(
        self, inputs: Sequence[FrontArray], optional: FrontArray
    ) -> tuple["Operator", Sequence[FrontArray]]:
        """Return the operator and the inputs for a call whose optional input may be None."""
        if optional is None or not self.optional:
            return self, inputs
        return self.optional.operator, (*inputs[: self.images], optional, *inputs[self.images :])

    def results(self, options: AnyOptions) -> int:
        """Return how many of a forward pass's outputs the user gets."""
        return 1 + self.extras(options) if self.extras else 1

    def returned(self, outputs: Sequence[FrontArray], options: AnyOptions) -> Any:
        """Return what the user gets: the result, or a tuple of it and the extras."""
        if self.extras and (extras := self.extras(options)):
            return tuple(outputs[: 1 + extras])
        return outputs[0]

    @property
    def images(self) -> int:
        """The number of inputs that are not parameters."""
        return len(self.inputs) - self.parameters

    def on_tile(
        self, inputs: Sequence[Spec], options: AnyOptions, part: Region
    ) -> tuple[Describe, AnyOptions, list[int]]:
        """Return the pass and options for a part's region, and the index at which its result
        starts."""
        if self.tile:
            return *self.tile(inputs, options, part), [axis.start for axis in part]
        assert self.region
        return self.forward, options, [axis.start for axis in self.region(inputs, options, part)]
