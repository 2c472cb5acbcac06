"""One sample's feature maps, as pictures."""

from __future__ import annotations

import math

import numpy as np


def channels_first(sample: np.ndarray) -> np.ndarray:
    """`[channels, height, width]` of a sample with three axes.

    A run does not record the layout, so only square maps are recognised as channels-last.
    """
    first, second, third = sample.shape
    return sample.transpose(2, 0, 1) if first == second != third else sample


def real(array: np.ndarray) -> np.ndarray:
    """As float64, with complex values by magnitude."""
    return (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64)


def mosaic(maps: np.ndarray, most: int = 32, side: int = 48) -> np.ndarray:
    """The first maps side by side as grey bytes on one scale, each at most `side` pixels wide.

    Values that are not finite, and the gaps between the maps, are white.
    """
    stride = math.ceil(max(maps.shape[1:]) / side)
    values = real(maps[:most, ::stride, ::stride]) / 2  # halved, so that no range overflows
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    with np.errstate(all="ignore"):
        grey = np.where(finite, (values - low) / (high - low or 1) * 235, 255).astype(np.uint8)
    return tiled(grey, side, 255)


def tiled(maps: np.ndarray, side: int, gap: float) -> np.ndarray:
    """The maps as one picture, small ones enlarged towards `side`, with lines of `gap` between."""
    zoom = max(side // max(maps.shape[1:]), 1)
    maps = maps.repeat(zoom, axis=1).repeat(zoom, axis=2)
    count, height, width = maps.shape
    columns = min(count, math.ceil(math.sqrt(1.4 * count * height / width)))
    rows = math.ceil(count / columns)
    tiles = np.full((rows * columns, height + 1, width + 1), gap, maps.dtype)
    tiles[:count, :height, :width] = maps
    sheet = tiles.reshape(rows, columns, height + 1, width + 1).transpose(0, 2, 1, 3)
    return sheet.reshape(rows * (height + 1), -1)[:-1, :-1]
