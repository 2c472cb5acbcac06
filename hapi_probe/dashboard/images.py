"""The dashboard's pictures of feature maps, and the steps on which they are drawn."""

from __future__ import annotations

import io

from PIL import Image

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
    png = io.BytesIO()
    Image.fromarray(mosaic(channels_first(kept[0]))).save(png, "PNG", compress_level=1)
    return png.getvalue()
