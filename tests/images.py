"""An image folder with one misfiled picture, and a way to look into a page."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.vision import transforms
from PIL import Image

from hapi_probe import Probe, open_run
from hapi_probe.views.description import describe
from tests import support

CLASSES = ("blue", "green", "red")
MISFILED = Path("val", "red", "strayed.png")


def write_folders(root):
    """Noisy pictures of each class's colour. The last of "red" in `val` is green."""
    rng = np.random.default_rng(0)

    def save(path, channel):
        pixels = rng.integers(20, 90, (12, 16, 3), np.uint8)
        pixels[..., channel] += 150
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)

    for split, count in (("train", 16), ("val", 12)):
        for name, channel in zip(CLASSES, (2, 1, 0), strict=True):
            for number in range(count):
                save(Path(root, split, name, f"{number:02}.png"), channel)
    save(Path(root, MISFILED), 1)


def folder(path):
    normalise = transforms.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])
    steps = transforms.Compose([transforms.ToTensor(), normalise])
    return paddle.vision.DatasetFolder(str(path), transform=steps)


def classifier():
    return nn.Sequential(nn.Conv2D(3, 8, 3), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 3))


def fit(root, **options):
    write_folders(root)
    model, probe = support.prepared(classifier), Probe(out=Path(root, "run"), **options)
    data = [folder(Path(root, split)) for split in ("train", "val")]
    model.fit(*data, batch_size=8, epochs=2, verbose=0, callbacks=[probe])
    return model, probe.run


def described(run):
    return describe(open_run(run) if isinstance(run, str) else run, charts=True)


def pixels(png):
    content = base64.b64decode(png.rpartition(",")[2]) if isinstance(png, str) else png
    return np.array(Image.open(io.BytesIO(content)).convert("RGB"))


class Parsed(HTMLParser):
    """A page's tags, its pictures' sources and its visible text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += "" if self.tags[-1:] == ["style"] else data
