"""What the data check says is true: its fixes when followed, its counts and its names."""

import concurrent.futures
import itertools
import random
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.vision import transforms as T
from PIL import Image

from hapi_probe import DataError, Probe, check_data
from tests import images
from tests.datacheck.parts import Computed, Pictures, conv, row, rows
from tests.datacheck.parts import prepared as prepared_with
from tests.platforms import needs_fork
from tests.support import prepared, seed

pytestmark = pytest.mark.compat


def error_of(data, model=None, **options):
    with pytest.raises(DataError) as raised:
        check_data(data, model, **options)
    return raised.value


@pytest.mark.parametrize("way", ["check_data", "fit"])
def test_the_check_finds_the_same_fault_in_any_thread(way):
    def check():
        data, model = rows(64, {41: lambda x, y: (x, np.int64(7))}), prepared_with()
        if way == "check_data":
            return str(error_of(data, model, check="full"))
        with pytest.raises(DataError) as raised:
            model.fit(data, batch_size=8, verbose=0, callbacks=[Probe(check="full")])
        return str(raised.value)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(check).result() == check()
    assert "sample 41, field 1 has the label 7" in check()


def shrink_at_times(image):
    return image.resize((9, 9)) if random.random() < 0.1 else image


@pytest.mark.parametrize("draw", range(3))
def test_a_fault_of_some_draws_is_said_to_be_one_and_its_fix_works(draw):
    def data(**options):
        steps = [shrink_at_times, T.RandomCrop(12, **options), T.ToTensor()]
        return Pictures(T.Compose(steps), count=96)

    seed(draw)
    said = str(error_of(data(), check="full"))
    assert "depends on a random draw" in said and "pad_if_needed=True" in said
    assert "convert" not in said and "repair this sample" not in said
    assert check_data(data(pad_if_needed=True), conv(), check="full").checked == 96


@needs_fork
def test_a_read_that_fails_once_without_a_draw_is_not_blamed_on_one():
    calls = itertools.count()
    said = str(error_of(Computed(8, lambda i: row(i + 0 // next(calls)))))
    assert "without an error on another try." in said and "random" not in said


SIZE, OF_BYTES, OF_UNITS = (
    T.Resize((12, 12)),
    T.Normalize([127.5] * 3, [127.5] * 3),
    T.Normalize([0.5] * 3, [0.5] * 3),
)
ADVICE = {
    "put Transpose() before Normalize": ([SIZE, OF_BYTES], [SIZE, T.Transpose(), OF_BYTES]),
    "put ToTensor() before Normalize": ([SIZE, OF_UNITS], [SIZE, T.ToTensor(), OF_UNITS]),
    "move Normalize(...) after ToTensor": ([OF_UNITS, T.ToTensor()], [T.ToTensor(), OF_UNITS]),
}


@pytest.mark.parametrize("is_attribute", [True, False])
@pytest.mark.parametrize("advice", list(ADVICE))
def test_a_transforms_fix_gives_sound_images(advice, is_attribute):
    def data(steps):
        pictures = Pictures(T.Compose(steps))
        return pictures if is_attribute else Computed(24, pictures.__getitem__)

    given, followed = ADVICE[advice]
    said = str(error_of(data(given), conv()))
    assert advice in said and "expects the channels first" in said
    report, image = check_data(data(followed), conv()), np.array(data(followed)[0][0])
    assert not report.warnings and -1 <= image.min() < -0.5 < 0.5 < image.max() <= 1


def resized_as_opencv_does(image):
    """It takes the first two axes for the sides, whatever they are."""
    image = np.asarray(image)
    return image[np.ix_(*(np.linspace(0, n - 1, 12).astype(int) for n in image.shape[:2]))]


@pytest.mark.parametrize("model", [conv, lambda: None])
def test_a_step_that_spoils_the_image_in_silence_is_the_one_to_move(model):
    data = Pictures(T.Compose([T.Transpose(), resized_as_opencv_does, OF_BYTES]))
    said = str(error_of(data, model()))
    assert "move resized_as_opencv_does before Transpose" in said and "float32 [3, 12, 12]" in said


@needs_fork
def test_a_fix_that_the_network_refuses_is_not_offered():
    said = str(error_of(Pictures(T.Compose([SIZE, OF_UNITS])), conv(channels=1)))
    assert "put ToTensor" not in said and "expects the channels first" in said


@pytest.mark.parametrize(("check", "looked_at"), [("quick", 32), ("full", 192)])
def test_a_count_says_out_of_how_many(check, looked_at):
    data = rows(192, dict.fromkeys(range(0, 192, 3), lambda x, y: (x, np.int64(3))))
    said = str(error_of(data, prepared_with(), check=check))
    listed = said.rpartition("looked at: ")[2].partition(".")[0].split(", ")
    assert f"Found in {len(listed)} of the {looked_at} samples" in said
    assert all(int(index) % 3 == 0 for index in listed)


@pytest.mark.parametrize("folder", ["my-packages", "lib/site-packages/suite"])
def test_the_failing_line_is_named_wherever_the_dataset_is(folder):
    (path := Path(folder, "data.py").resolve()).parent.mkdir(parents=True)
    lines = ["import json", "class Data:", "  def __len__(self): return 8"]
    path.write_text("\n".join([*lines, "  def __getitem__(self, i): return json.loads('')"]))
    data = runpy.run_path(str(path), run_name="data")["Data"]()
    assert "data.py, line 4 (`def __getitem__" in str(error_of(data))


class Files(paddle.io.Dataset):
    """Images in their classes' folders. `order` and `numbers` may belie `files` and `classes`."""

    classes = ("blue", "green", "red")

    def __init__(self, order=range(37), numbers=(0, 1, 2), is_preloaded=False):
        self.files = sorted(map(str, Path("val").glob("*/*.png")))
        self.order, self.numbers = list(order), dict(zip(self.classes, numbers, strict=True))
        self.held = {file: Image.open(file).copy() for file in self.files if is_preloaded}

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[self.order[index]]
        image = self.held.get(file) or Image.open(file)
        return T.to_tensor(image), self.numbers[Path(file).parent.name]


SHUFFLED = np.random.default_rng(0).permutation(37).tolist()


@pytest.mark.parametrize(
    ("options", "has_files", "has_classes"),
    [
        ({}, True, True),
        ({"order": SHUFFLED}, False, True),
        ({"numbers": (2, 0, 1)}, True, False),
        ({"is_preloaded": True, "order": SHUFFLED}, False, False),
    ],
)
def test_a_name_is_right_or_absent_with_a_note(options, has_files, has_classes):
    images.write_folders(".")
    data, probe = Files(**options), Probe([], dashboard=False)
    prepared(images.classifier).evaluate(data, 8, verbose=0, callbacks=[probe])
    for sample in images.described(probe.run)["hardest"]:
        file = data.files[data.order[sample["index"]]]
        assert sample["file"] == (file if has_files else None)
        assert sample["label_name"] == (Path(file).parent.name if has_classes else None)
    notes = " ".join(probe.run.notes)
    assert ("No file names" not in notes, "No class names" not in notes) == (has_files, has_classes)


@pytest.mark.parametrize("order", [range(37), SHUFFLED])
def test_an_error_names_the_file_that_was_read_or_none(order):
    images.write_folders(".")
    Image.new("RGB", (5, 5)).save("val/green/03.png")
    said = str(error_of(Files(order), nn.Conv2D(3, 2, 3), check="full")).splitlines()[0]
    assert (".png" in said, "03.png" in said) == (order is not SHUFFLED,) * 2
