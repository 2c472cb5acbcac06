import numpy as np
import paddle
import pytest
from paddle import nn

import hapi_probe
from hapi_probe import OptionError, UnknownNameError, layer_outputs
from hapi_probe import tap as keep

pytestmark = [pytest.mark.fast, pytest.mark.compat]

IMAGE = np.ones((1, 1, 28, 28), "float32")
LENET = paddle.vision.LeNet()


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("fc.1", ["fc.1"]),
        ("fc.*", ["fc.0", "fc.1", "fc.2"]),
        ("*", ["features", "fc"]),
        ("**.2", ["features.2", "fc.2"]),
        ("f**c**", ["fc.0", "fc.1", "fc.2", "fc"]),
        ("features.[0-1]", ["features.0", "features.1"]),
        (nn.Conv2D, ["features.0", "features.3"]),
        (LENET.fc[2], ["fc.2"]),
        (LENET, ["network"]),
        (lambda name, layer: name.endswith("5"), ["features.5"]),
        (["fc.2", nn.ReLU, "fc.2"], ["features.1", "features.4", "fc.2"]),
        ({"fc.0": 1}.keys(), ["fc.0"]),
        (LENET.children(), ["features", "fc"]),
        ([], []),
    ],
)
def test_ways_to_choose(layers, names):
    assert list(layer_outputs(LENET, IMAGE, layers=layers)) == names


@pytest.mark.parametrize(
    ("layers", "advice"),
    [
        (["fc.0", "feature.1"], "'feature.1'.*Closest: features.1"),
        ("feat*3", r"did you mean 'feat\*\*3'"),
        (nn.Conv1D, "no layer of the class Conv1D. Closest: Conv2D"),
        (nn.ReLU(), "not part of the network"),
        (lambda name, layer: False, "accepts none"),
    ],
)
def test_a_choice_that_matches_nothing_is_an_error(layers, advice):
    with pytest.raises(UnknownNameError, match=advice):
        layer_outputs(LENET, IMAGE, layers=layers)


@pytest.mark.parametrize("item", [3, int, lambda name: True])
def test_something_that_is_no_choice_is_an_error(item):
    with pytest.raises(OptionError, match="It takes names"):
        layer_outputs(LENET, IMAGE, layers=[item])


def test_a_shared_layers_second_name_points_to_its_first():
    with pytest.raises(UnknownNameError, match="choose '0', or '0#2'"):
        layer_outputs(nn.Sequential(*[nn.ReLU()] * 2), IMAGE, layers="1")


def test_names_that_look_like_patterns_are_taken_literally_first():
    network = nn.Sequential(("a:0", nn.ReLU()), ("b[1]", nn.Tanh()), ("a", nn.Sigmoid()))
    assert list(layer_outputs(network, IMAGE, layers=["a:0", "b[1]"])) == ["a:0", "b[1]"]


def _helper(x):
    return hapi_probe.tap("deep", x + x)


class Fixed(nn.Layer):
    def forward(self, x):
        return _helper(keep("near", x if x.ndim else -x))


class Numbered(nn.Layer):
    def forward(self, x):
        return [keep(f"head{n}", x + n) for n in range(2)]


class Helped(nn.Layer):
    def __init__(self):
        super().__init__()
        self.helper = type("Helper", (), {"weigh": lambda _, x: keep("weighed", 2 * x)})()

    def forward(self, x):
        return self.helper.weigh(x)


def test_a_tap_is_found_wherever_it_is_and_however_its_name_is_made():
    assert list(layer_outputs(Fixed(), IMAGE, layers=["near", "deep"])) == ["near", "deep"]
    assert list(layer_outputs(Numbered(), IMAGE, layers="head*")) == ["head0", "head1"]
    assert layer_outputs(Helped(), IMAGE, layers="weighed")["weighed"].max() == 2


@pytest.mark.parametrize(("network", "name"), [(Fixed(), "deep"), (Numbered(), "head1")])
def test_a_misspelt_tap_is_an_error(network, name):
    assert list(layer_outputs(network, IMAGE, layers=name)) == [name]
    with pytest.raises(UnknownNameError, match=f"Closest: {name}"):
        layer_outputs(network, IMAGE, layers=name + "s")
