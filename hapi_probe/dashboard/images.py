"""Feature maps: on which steps they are drawn, and as what."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from hapi_probe.record import Entry, StepRecord
from hapi_probe.views.feature_maps import channels_first, mosaic


def is_due(record: StepRecord, earlier: int) -> bool:
    """Whether to draw a recorded step that follows `earlier` others in its pass.

    That is a pass's first, and ever fewer later ones of a long epoch: VisualDL keeps only ten.
    """
    if earlier:
        return record.mode == "train" and earlier >= 16 and earlier.bit_count() == 1
    very_short_epochs = record.train_step < 8 * record.epoch
    return record.epoch < 16 or record.epoch % 16 == 0 or not very_short_epochs


def feature_maps(entry: Entry) -> bytes | None:
    """A PNG of the first sample's channels, if the entry is a batch of maps."""
    kept = entry.kept
    if entry.kind != "outputs" or kept is None or kept.ndim != 4 or not kept.size:
        return None
    return _png(mosaic(channels_first(kept[0])))


def _png(grey: np.ndarray) -> bytes:
    height, width = grey.shape
    lines = np.zeros((height, width + 1), np.uint8)  # each begins with its filter: none
    lines[:, 1:] = grey
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.tobytes(), 1),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
