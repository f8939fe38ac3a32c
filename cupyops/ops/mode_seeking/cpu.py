"""The definition of the mode-seeking loss and of its gradients, in NumPy."""

import numpy as np

from cupyops.ops.mode_seeking.call import ModeSeekingCall, pairs_in
from cupyops.runtime.operator import Wrt


@np.errstate(divide="ignore", invalid="ignore")
def forward(call: ModeSeekingCall, wrt: Wrt, *inputs: np.ndarray) -> list[np.ndarray]:
    real = [np.asarray(each, call.result.dtype) for each in inputs]
    differences = real[0] - real[1], real[2] - real[3]
    images, latents = (
        np.abs(each).reshape(call.groups, -1).mean(axis=1, dtype=np.float64) for each in differences
    )
    offset = call.eps if call.per_sample else call.eps * latents
    below = images + offset
    # 0 / 0 counts as 0, and has no slope.
    inverse = np.where((below == 0) & (latents == 0), 0, 1 / below)
    ratios = latents * inverse
    slopes = [-ratios * inverse, inverse if call.per_sample else images * inverse**2]
    sizes = [[inputs[0].size], [inputs[2].size]]
    codes = [np.nan_to_num(np.sign(differences[pair]) + 1, nan=3) for pair in pairs_in(wrt)]
    saved = [np.divide(slopes, sizes).T, *[each.astype(np.uint8) for each in codes]]
    return [ratios.mean(), *(saved if wrt else ())]


@np.errstate(invalid="ignore")
def backward(call: ModeSeekingCall, wrt: Wrt, *arrays: np.ndarray) -> list[np.ndarray]:
    upstream, slopes, *saved = arrays[len(call.inputs) :]
    codes = dict(zip(pairs_in(wrt), saved, strict=True))

    def gradient(i: int) -> np.ndarray:
        factor = (-1) ** i * upstream * slopes[:, i // 2]
        signs = np.array([-1, 0, 1, np.nan], call.result.dtype)[codes[i // 2]]
        return np.reshape(signs.reshape(call.groups, -1) * factor[:, None], signs.shape)

    return [gradient(i) for i in wrt]
