"""Each kind of fatal fault: found before the first step, or else named when it is met."""

import os

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.io import ConcatDataset, DataLoader, Subset
from paddle.vision import transforms as T
from paddle.vision.datasets import DatasetFolder
from PIL import Image

from hapi_probe import DataError, check_data
from tests.datacheck.parts import (
    Calls,
    Computed,
    Listed,
    Pictures,
    Streamed,
    TwoInputs,
    chw,
    conv,
    dense,
    every,
    failing_at,
    fit,
    image_folder,
    prepared,
    row,
    rows,
)
from tests.platforms import needs_fork

pytestmark = pytest.mark.compat


def with_ids(bad):
    ids = np.array([1, 2, 0])
    return Listed((row(i)[0], ids + 40 * (i == bad), row(i)[1]) for i in range(40))


def as_dict(x, y):
    return {"features": x, "label": y}


def refuses_large(inner, x):
    assert x.max() < 100, "too large"
    return inner(x)


def flattening():
    return nn.Sequential(nn.Conv2D(3, 2, 3), nn.Flatten(), nn.Linear(2 * 9 * 9, 3))


def masks(bad):
    mask = np.where(np.eye(6, dtype=bool), 255, 1).astype("int64")
    image = np.random.default_rng(0).normal(size=(20, 3, 6, 6)).astype("float32")
    return Listed((image[i], mask + 4 * (i == bad) * (mask == 1)) for i in range(20))


def functional_loss(scores, labels):
    return nn.functional.cross_entropy(scores, labels)


def positions():
    table = nn.Embedding(4, 1)
    return Calls(lambda _, x: table(paddle.arange(x.shape[1])).sum() + x[:, :3], table)


ANY = object()

# name: (data, the model's arguments, index, field, what the message says)
FAULTS = {
    "first sample's shape": lambda: (
        rows(odd={0: lambda x, y: (x[:4], y)}), (), 0, 0, ["float32 [4]", "float32 [5]"],
    ),
    "first label is text": lambda: (rows(odd={0: lambda x, y: (x, "2")}), (), 0, 1, ["string"]),
    "label is None": lambda: (rows(odd={17: lambda x, y: (x, None)}), (), 17, 1, ["None"]),
    "one float64 row": lambda: (
        rows(odd={17: lambda x, y: (x.astype("float64"), y)}), (), 17, 0, ["float64", "float32"],
    ),
    "one float label": lambda: (rows(odd={17: lambda x, y: (x, 1.0)}), (), 17, 1, ["float64"]),
    "one NaN label": lambda: (rows(odd={17: lambda x, y: (x, np.nan)}), (), 17, 1, ["float64"]),
    "one label in an array": lambda: (
        rows(odd={17: lambda x, y: (x, np.array([y]))}), (), 17, 1, ["int64 [1]"],
    ),
    "negative label": lambda: (rows(odd={17: lambda x, y: (x, -1)}), (), 17, 1, ["-1", "0 to 2"]),
    "label for a function": lambda: (
        rows(odd={17: lambda x, y: (x, 9)}), (None, functional_loss), 17, 1, ["9", "0 to 2"],
    ),
    "labels from one": lambda: (every(lambda x, y: (x, y + 1)), (), ANY, 1, ["subtract 1"]),
    "one-hot labels": lambda: (
        every(lambda x, y: (x, np.eye(3, dtype="int64")[y])), (), ANY, 1, ["argmax"],
    ),
    "integer targets": lambda: (
        every(lambda x, y: (x, np.array([y % 2]))), (dense(1), nn.BCEWithLogitsLoss()),
        ANY, 1, ['astype("float32")'],
    ),
    "targets of another width": lambda: (
        every(lambda x, y: (x, x[:2])), (None, nn.MSELoss()), ANY, 1, ["[8, 3]", "[8, 2]"],
    ),
    "too few features": lambda: (every(lambda x, y: (x[:4], y)), (), ANY, 0, ["5 features"]),
    "no label": lambda: (every(lambda x, y: (x,)), (), ANY, None, ["1 field", "no label"]),
    "an extra field": lambda: (every(lambda x, y: (x, y, 7)), (), ANY, None, ["3 fields", "only"]),
    "a file name beside": lambda: (
        every(lambda x, y: (x, y, "a.png")), (), ANY, 2, ["string", "leave this field out"],
    ),
    "text first": lambda: (every(lambda x, y: ("a b", y)), (), ANY, 0, ["string"]),
    "label first": lambda: (every(lambda x, y: (y, x)), (), ANY, None, ["(field 1, field 0)"]),
    "objects": lambda: (every(lambda x, y: (x.astype(object), y)), (), ANY, 0, ["np.asarray"]),
    "uint32": lambda: (every(lambda x, y: (x, np.uint32(y))), (), ANY, 1, ["uint32", "int64"]),
    "no return": lambda: (Computed(9, lambda i: None), (), ANY, None, ["None", "return"]),
    "a missing key": lambda: (
        Listed({"features": row(i)[0]} if i == 17 else as_dict(*row(i)) for i in range(40)),
        (), 17, "label", ["missing"],
    ),
    "__len__ too large": lambda: (
        Computed(41, rows().samples.__getitem__), (), 40, None, ["IndexError", "__len__"],
    ),
    "ragged": lambda: (
        Listed((row(i)[0][: 2 + i % 3], 0) for i in range(40)), (), ANY, 0, ["pad"],
    ),
    "samples left unstacked": lambda: (
        DataLoader(rows(), batch_size=4, collate_fn=list), (), None, None, ["collate_fn (list)"],
    ),
    "a sampler of single indices": lambda: (
        DataLoader(rows(), batch_sampler=range(40)), (), None, None, ["not iterable"],
    ),
    "sequences too long": lambda: (
        Listed((np.full(9, i % 7), 0) for i in range(40)),
        (nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(12, 3)),), ANY, 0, ["shape [6]"],
    ),
    "empty": lambda: (Listed([]), (), None, None, ["empty"]),
    "joined unlike": lambda: (
        ConcatDataset([rows(38), every(lambda x, y: (x[:3], y), 1)]), (), 38, 0, ["float32 [3]"],
    ),
    "id in a second input": lambda: (with_ids(17), (TwoInputs(),), 17, 1, ["41", "0 to 6"]),
    "longer than the positions": lambda: (rows(), (positions(),), ANY, 0, ["0 to 3"]),
    "refused by the network": lambda: (
        rows(odd={17: lambda x, y: (x + 500, y)}), (Calls(refuses_large),), 17, 0, ["too large"],
    ),
    "a last batch of one": lambda: (
        rows(41), (Calls(lambda inner, x: inner(x.reshape([8, 5]))),), None, None, ["drop_last"],
    ),
    "a pixel's label": lambda: (
        masks(13), (nn.Conv2D(3, 3, 1), nn.CrossEntropyLoss(ignore_index=255, axis=1)),
        13, 1, ["label 5"],
    ),
    "uint8, channels last": lambda: (
        Pictures(np.asarray), (conv(),), ANY, 0, ["uint8", "Transpose", "float32"],
    ),
    "gray without its axis": lambda: (
        Pictures(lambda image: chw(image)[0]), (conv(1),), ANY, 0, ["[1, 14, 14]"],
    ),
    "images too large": lambda: (Pictures(chw), (flattening(),), ANY, 0, ["Resize((11, 11))"]),
    "a class for a step": lambda: (
        Pictures(T.Compose([T.ToTensor])), (conv(),), ANY, 0, ["write ToTensor()"],
    ),
    "a list for a transform": lambda: (Pictures([chw]), (conv(),), ANY, None, ["Compose"]),
    "ToTensor twice": lambda: (
        Pictures(T.Compose([T.ToTensor(), Image.fromarray])), (conv(),), ANY, None, ["Step 2"],
    ),
    "a stream's sample": lambda: (
        DataLoader(Streamed(lambda: rows(odd={17: lambda x, y: (x, 5)}).samples), batch_size=8),
        (), 17, 1, ["label 5"],
    ),
    "ready batches": lambda: ([[np.ones((4, 5)), np.ones(4, "int64")]], (), None, 0, ["float64"]),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("check", ["full", False])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name, check):
    data, model, index, field, words = FAULTS[name]()
    outcome = fit(data, prepared(*model), check=check)
    error = outcome.error
    assert isinstance(error, DataError), repr(error)
    assert (error.split, error.field) == ("train", field), str(error)
    assert index is ANY or error.index == index, str(error)
    assert [word for word in words if word not in str(error)] == [], str(error)
    assert not (check and outcome.steps)


PLANTS = {
    "raises": lambda x, y: {}[0],
    "none": lambda x, y: None,
    "shape": lambda x, y: (x[1:], y),
    "float64": lambda x, y: (x.astype("float64"), y),
    "label": lambda x, y: (x, y + 3),
    "text": lambda x, y: (x, str(y)),
    "field": lambda x, y: (x,),
}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    size=st.integers(5, 150),
    place=st.floats(0, 1),
    plant=st.sampled_from(sorted(PLANTS)),
    batch_size=st.integers(1, 16),
    shuffle=st.booleans(),
    workers=st.sampled_from([0, 0, 2]),
    check=st.sampled_from(["quick", "full", False]),
)
def test_a_planted_fault_gives_back_its_index(
    size, place, plant, batch_size, shuffle, workers, check
):
    index = round(place * (size - 1))
    data = Computed(size, lambda i: PLANTS[plant](*row(i)) if i == index else row(i))
    options = {"batch_size": batch_size, "shuffle": shuffle, "num_workers": workers}
    error = fit(data, check=check, **options).error
    assert isinstance(error, DataError), repr(error)
    assert error.index == index, str(error)


@needs_fork
def test_a_fault_that_depends_on_who_is_first_in_the_batch():
    data = Listed(as_dict(*row(i)) | ({"note": 1} if i == 17 else {}) for i in range(40))
    error = fit(data).error
    assert (error.index, error.field) == (17, "note")
    assert fit(data, shuffle=False).error is None


def test_eval_images_without_the_training_transform():
    train = Pictures(T.Compose([T.Transpose(), T.Normalize([127.5] * 3, [127.5] * 3)]))
    outcome = fit(train, prepared(conv()), held_out=Pictures())
    assert str(outcome.error).splitlines()[:4] == [
        "eval sample 0, field 0 is a PIL.Image.Image (14x14, mode RGB),"
        " which the DataLoader cannot batch.",
        "  The eval dataset (Pictures) has no transform.",
        "  The train dataset uses Compose([Transpose(...), Normalize(...)]);"
        " with it, this sample becomes float32 [3, 14, 14].",
        "  Fix: pass the same transform to the eval dataset.",
    ]
    assert outcome.steps == 0


def test_a_fix_that_does_not_work_is_not_offered():
    train = Pictures(lambda image: chw(image) if image.width == 14 else 1 / 0)
    error = fit(train, prepared(conv()), held_out=Pictures(size=(9, 9))).error
    assert "same transform" not in str(error)
    assert "transform=paddle.vision.transforms.ToTensor()" in str(error)


def test_the_file_is_named_through_wrappers():
    root, files = image_folder()
    files[7].write_bytes(b"not an image")
    folder = DatasetFolder(root, transform=chw)
    data = ConcatDataset([Pictures(chw, count=5), Subset(folder, [11, 7, 2])])
    with pytest.raises(DataError) as raised:
        check_data(data)
    assert raised.value.index == 6
    assert str(raised.value).startswith(f"train sample 6 ({files[7]}) could not be read")
    assert isinstance(raised.value.__cause__, OSError)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_check_lists_every_bad_sample_by_cause(workers):
    kinds = {3: "none", 250: "none", 77: "label", 78: "label", 299: "label", 140: "raises"}
    data = Computed(300, lambda i: PLANTS[kinds[i]](*row(i)) if i in kinds else row(i))
    error = fit(data, check="full", num_workers=workers).error
    assert error.index == 3
    assert "Found in 2 of the 300 samples that were looked at: 3, 250." in str(error)
    assert "Found in 3 of the 300 samples that were looked at: 77, 78, 299." in str(error)
    assert "train sample 140 could not be read: KeyError" in str(error)


@pytest.mark.parametrize("workers", [0, 2])
@needs_fork
def test_a_sample_that_crashes_its_process_is_found_beforehand(workers):
    outcome = fit(failing_at(17, os.abort), num_workers=workers)
    assert (outcome.error.index, outcome.steps) == (17, 0)
    assert "SIGABRT" in str(outcome.error)


@needs_fork
def test_a_stream_that_crashes_its_worker_is_found_beforehand():
    stream = Streamed(lambda: (os.abort() if i == 17 else row(i) for i in range(40)))
    outcome = fit(DataLoader(stream, batch_size=8, num_workers=1), check="full")
    assert (outcome.error.index, outcome.steps) == (17, 0)


def tired(inner, x):
    inner.calls = getattr(inner, "calls", 0) + 1
    if inner.calls > 3:
        raise RuntimeError("tired")
    return inner(x)


@pytest.mark.parametrize("check", ["full", False])
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (lambda: prepared(nn.Sequential(nn.Linear(5, 8), nn.Linear(7, 3))), ValueError),
        (lambda: prepared(Calls(lambda inner, x: inner.missing(x))), AttributeError),
        (lambda: prepared(Calls(lambda inner, x: (inner(x), x))), TypeError),
        (lambda: prepared(Calls(tired)), RuntimeError),
        (lambda: prepared(loss=lambda scores, labels: 1 / 0), ZeroDivisionError),
    ],
)
def test_an_error_of_the_model_passes_through(model, kind, check):
    assert type(fit(rows(), model(), check=check).error) is kind


def test_predict_needs_no_labels_and_names_its_split():
    from hapi_probe import Probe

    def predict(data):
        probe = Probe([], out="run", dashboard=False)
        return prepared().predict(data, batch_size=8, verbose=0, callbacks=[probe])

    assert len(predict(every(lambda x, y: (x, "a.png")))[0]) == 5
    with pytest.raises(DataError, match="predict sample 0, field 0 is float64"):
        predict(every(lambda x, y: (x.astype("float64"),)))
