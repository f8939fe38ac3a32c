"""The mode-seeking loss's options, and the checked call that they and the inputs' specs make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cupyops.ops.walk import MAX_AXES
from cupyops.runtime import checks
from cupyops.runtime.operator import Batch
from cupyops.runtime.spec import Spec, dense, working_type

INPUTS = ("img1", "img2", "z1", "z2")


class Options(NamedTuple):
    eps: float = 1e-5
    form: str = "sample"


@dataclass(frozen=True)
class ModeSeekingCall:
    inputs: tuple[Spec, ...]
    eps: float
    per_sample: bool

    @property
    def stacked(self) -> int:
        return self.inputs[0].stacked

    @property
    def batch_axes(self) -> int:
        """The number of first axes that no sum of differences crosses."""
        return self.stacked + 1 if self.per_sample else self.stacked

    @property
    def groups(self) -> int:
        """The number of ratios in one call's mean: the batch as a whole has one."""
        return self.inputs[0].single.shape[0] if self.per_sample else 1

    @property
    def result(self) -> Spec:
        return dense(self.inputs[0].shape[: self.stacked], working_type(*self.inputs))

    @property
    def slopes(self) -> Spec:
        """The loss's derivatives by each group's sum of differences: the images', the latents'."""
        return dense((*self.result.shape, self.groups, 2), self.result.dtype)

    def like(self, i: int, dtype: str | None = None) -> Spec:
        """Return a dense array in the memory order of an input."""
        return self.inputs[i].like(dtype=dtype, outermost=self.batch_axes if self.stacked else 0)

    def signs(self, pair: int) -> Spec:
        """Return the spec of the codes for the images' (0) or the latents' (1) differences.

        A code is the sign plus 1, or 3 for NaN.
        """
        return self.like(2 * pair, "uint8")

    def batches(self, *others: Spec) -> list[Batch]:
        """Return the inputs and `others`, which have the result's shape, for a `Pass`."""
        inputs = [Batch(array, self.batch_axes) for array in self.inputs]
        return inputs + [Batch(array, self.stacked) for array in others]

    def saved(self, wrt: Sequence[int]) -> list[Spec]:
        return [self.slopes, *map(self.signs, pairs_in(wrt))] if wrt else []


def pairs_in(wrt: Sequence[int]) -> list[int]:
    return sorted({i // 2 for i in wrt})


def check(stack: Sequence[Spec], options: Options) -> ModeSeekingCall:
    inputs = [spec.single for spec in stack]
    for name, spec in zip(INPUTS, inputs, strict=True):
        checks.image_type(name, spec)
        if not 1 <= len(spec.shape) <= MAX_AXES:
            raise ValueError(
                f"{name} has shape {spec.shape}, but it must have from 1 to {MAX_AXES} axes, "
                "with the batch first."
            )

    def shapes(i: int, j: int) -> str:
        return " and ".join(f"{INPUTS[k]} has shape {inputs[k].shape}" for k in (i, j))

    for i in (0, 2):
        if inputs[i].shape != inputs[i + 1].shape:
            raise ValueError(f"{shapes(i, i + 1)}. They must be equal.")
    if inputs[0].shape[0] != inputs[2].shape[0]:
        raise ValueError(f"{shapes(0, 2)}. Their batch sizes, on the first axis, must be equal.")
    if 0 in (inputs[0].size, inputs[2].size):
        raise ValueError(f"{shapes(0, 2)}, so the loss is a mean of nothing.")
    checks.choice("form", options.form, ("sample", "batch"))
    eps = checks.number("eps", options.eps, 0, 1e30)
    return ModeSeekingCall(tuple(stack), eps, options.form == "sample")
