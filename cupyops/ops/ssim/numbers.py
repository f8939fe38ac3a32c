"""`ssim_weight` and `data_range` as an input, for programs that JAX or torch has compiled.

Elsewhere they travel in each launch's struct. A compiled program cannot change that, so it passes
an array of the two, and stand-ins for them among the options.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cupyops.ops.ssim.doubts import FAR_FROM_UNIT
from cupyops.ops.ssim.pair import RANGES, ImagePair
from cupyops.runtime.operator import Describe, Numbered, Operator, Pass, Wrt
from cupyops.runtime.spec import Spec
from cupyops.runtime.structs import Struct, of_type, struct

# A description that also takes the numbers' spec, or None.
WithNumbers = Callable[..., Pass]


def with_numbers(operator: Operator) -> Operator:
    """Give an operator its `numbered` twin. Its passes must take the keyword `numbers`."""
    assert operator.backward
    count = len(operator.inputs)
    twin = replace(
        operator,
        inputs=(*operator.inputs, "numbers"),
        forward=_taking_numbers(operator.forward, count),
        backward=_taking_numbers(operator.backward, count),
        optional=None,
    )
    return replace(operator, numbered=Numbered(twin, tuple(RANGES), _stand_ins))


def _stand_ins(options: Any, known: dict[str, float]) -> Any:
    for name, value in known.items():
        if not RANGES[name][0] <= value <= RANGES[name][1]:
            return None
    if hasattr(options, "ssim_weight"):
        options = options._replace(ssim_weight=0.5)
    if options.data_range is None:
        return options
    # All that matters of the range is whether it is small enough for a warning.
    is_small = "data_range" in known and known["data_range"] < FAR_FROM_UNIT
    return options._replace(data_range=1.0 if is_small else 255.0)


def _taking_numbers(describe: WithNumbers, place: int) -> Describe:
    def described(specs: Sequence[Spec], options: Any, wrt: Wrt) -> Pass:
        others = [*specs[:place], *specs[place + 1 :]]

        def on_cpu(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            values = zip(RANGES, arrays[place].tolist(), strict=True)
            given = {name: v for name, v in values if getattr(options, name, None) is not None}
            step = describe(others, options._replace(**given), wrt)
            return step.cpu(*arrays[:place], *arrays[place + 1 :])

        return describe(others, options, wrt, numbers=specs[place])._replace(cpu=on_cpu)

    return described


def numbers_struct(pair: ImagePair) -> Struct:
    """Return the kernels' struct Numbers."""
    stride = pair.numbers.merged_stride(pair.layout.stacked) if pair.numbers else 0
    return struct(**of_type("int64", calls=pair.calls, call_stride=stride))


def numbers_settings(pair: ImagePair) -> dict[str, str | int]:
    """Return the compile-time settings that say whether a kernel reads the range from there."""
    dtype = pair.numbers.dtype if pair.numbers else pair.real
    return {"Number": dtype, "READS_RANGE": pair.reads_range}
