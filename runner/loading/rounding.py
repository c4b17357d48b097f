"""Rounds weights to four bits, with no calibration data."""

import ml_dtypes
import numpy as np

SAMPLE_ROWS = 128  # The first rows of a matrix stand for all, so that every shard judges its inputs alike.
_LARGEST_CODE = 15
_STEPS = 14.5, 15, 15.5, 16, 16.5  # that a group's range may be cut into. Past 15, its ends are clipped.
_FLOOR, _POWER = 0.02, 1.5  # Powers from 1 to 2 do about equally well, and 3 much worse.
_GROUPS_AT_ONCE = 2048  # They stay in the cache while the candidates are tried.


def importance_of(sample: np.ndarray) -> np.ndarray:
    """How much an error matters in each input, from [rows, groups, group] of a matrix.

    Training leaves an input whose activations are large with small weights in every row.
    """
    with np.errstate(all="ignore"):
        squares = np.square(sample).mean(axis=0)
        return np.nan_to_num((squares / squares.mean(axis=1, keepdims=True) + _FLOOR) ** -_POWER, nan=1)


def round_groups(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unsigned codes like `values`, which is [rows, groups, group], and a scale and a zero for each group."""
    rows = max(_GROUPS_AT_ONCE // values.shape[1], 1)
    with np.errstate(all="ignore"):  # The scale still shows a group that isn't finite.
        parts = [_search(values[first : first + rows], importance) for first in range(0, len(values), rows)]
    codes, scales, zeros = map(np.concatenate, zip(*parts, strict=True))
    return codes, scales, zeros


def _search(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits a scale to each candidate's codes by least squares, and keeps the one with the least error.

    Zero points are whole, since small weights that can't be exactly 0 cost more than a finer grid gains.
    """
    # NumPy reduces over a first axis much faster than over a short last one.
    values, importance = np.moveaxis(values, 2, 0).copy(), importance.T[:, None].copy()
    low, high = values.min(axis=0, initial=0), values.max(axis=0, initial=0)
    width = np.maximum(high - low, np.float32(1e-30))
    steps = np.array(_STEPS, np.float32)[:, None, None]
    zeros = np.rint(_LARGEST_CODE / 2 - (low + high) / (2 * width) * steps).clip(0, _LARGEST_CODE)
    shares, weighted = values / width, values * importance

    def levels(steps: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(np.rint(shares * steps), -zeros), _LARGEST_CODE - zeros)

    fits = [
        ((each * weighted).sum(axis=0), (each * each * importance).sum(axis=0))
        for each in map(levels, steps, zeros)
    ]
    products, squares = np.stack(fits, axis=1)
    scales = products / np.maximum(squares, np.float32(1e-30))
    best = (scales * products).argmax(axis=0)  # What a fit explains is largest where its error is least.
    steps, scales, zeros = (np.choose(best, each) for each in (steps, scales, zeros))
    return np.moveaxis((levels(steps, zeros) + zeros).astype(np.uint8), 0, 2), scales, zeros.astype(np.int8)


def round_symmetric(groups: np.ndarray, form: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """To the nearest of a form's numbers: the codes, a scale for each group, and a gain for each row."""
    peaks = np.maximum(np.abs(groups).max(axis=2), 1e-20)
    gains = np.ones((len(groups), 1), np.float32)
    if form == "int4":
        scales = np.maximum(peaks / 7, np.finfo(np.float16).smallest_subnormal).astype(np.float16)
    elif form == "mxfp4":
        scales = np.exp2(np.ceil(np.log2(peaks / 6))).astype(ml_dtypes.float8_e8m0fnu)
    else:
        gains = peaks.max(axis=1, keepdims=True) / (6 * 448)  # the largest code and the largest scale
        scales = np.maximum(peaks / 6 / gains, 2.0**-9).astype(ml_dtypes.float8_e4m3fn)
    scaled = groups / (scales.astype(np.float32) * gains)[..., None]
    if form == "int4":
        return np.rint(scaled).clip(-8, 7).astype(np.int8).view(np.uint8) & 15, scales, gains
    return scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8), scales, gains
