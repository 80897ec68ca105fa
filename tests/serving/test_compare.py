"""Each cause is planted, between modules, against Keras, and against a dump with other names and another layout."""

import copy
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outsize import compare

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
IMAGES = torch.rand(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def network():
    layers = OrderedDict(stem=nn.Conv2d(3, 8, 3, padding=1), act1=nn.ReLU(), conv=nn.Conv2d(8, 8, 3, padding=1))
    layers |= OrderedDict(
        norm=nn.BatchNorm2d(8), act2=nn.ReLU(), pad=nn.ZeroPad2d((0, 1, 0, 1)), down=nn.Conv2d(8, 6, 3, 2)
    )
    layers |= OrderedDict(flat=nn.Flatten(), hidden=nn.Linear(384, 12), drop=nn.Dropout(0.5), square=nn.Linear(12, 12))
    model = nn.Sequential(layers | OrderedDict(act3=nn.Tanh(), head=nn.Linear(12, 5)))
    model.norm.running_mean.normal_(0, 0.1), model.norm.running_var.uniform_(0.01, 0.1)
    return model.eval().requires_grad_(False)


def on_input(convert):
    return lambda m: m.register_forward_pre_hook(lambda _, inputs: convert(inputs[0]))


def weight_of(name, convert):
    return lambda m: (weight := getattr(m, name).weight).copy_(convert(weight.clone()).reshape(weight.shape))


def shift_labels(model):
    model.head.weight.copy_(model.head.weight.roll(1, 0)), model.head.bias.copy_(model.head.bias.roll(1))


FAULTS = [
    ("training-mode", "norm", lambda m: m.train()),
    ("training-mode", "drop", lambda m: m.drop.train()),
    ("weights-not-loaded", "conv", lambda m: m.conv.reset_parameters()),
    ("weights-not-loaded", "square", lambda m: m.square.reset_parameters()),
    ("weights-not-loaded", "norm", lambda m: m.norm.reset_running_stats()),
    ("transposed-kernel", "square", weight_of("square", torch.t)),
    ("transposed-kernel", "conv", weight_of("conv", lambda w: w.transpose(2, 3))),
    ("transposed-kernel", "down", weight_of("down", lambda w: w.permute(2, 3, 1, 0))),
    ("channel-order", "stem", on_input(lambda x: x.flip(1))),
    ("channel-order", "hidden", weight_of("hidden", lambda w: w.view(12, 6, 64).transpose(1, 2))),
    ("input-scale", "stem", on_input(lambda x: x * 255)),
    ("input-scale", "stem", on_input(lambda x: 2 * x - 1)),
    ("padding", "conv", lambda m: setattr(m.conv, "padding_mode", "reflect")),
    ("padding", "pad", lambda m: setattr(m.pad, "padding", (1, 0, 1, 0))),
    ("epsilon", "norm", lambda m: setattr(m.norm, "eps", 1e-3)),
    ("labels-off-by-one", "head", shift_labels),
]


def dumped(model, path):
    """With channels last, other names, and no layer that only reshapes."""
    arrays = {}
    for at, layer in enumerate(model):
        if not isinstance(layer, nn.Flatten):
            layer.register_forward_hook(
                lambda _, __, out, at=at: arrays.update({f"op_{at}": out.movedim(1, -1).numpy()})
            )
    model(IMAGES)
    np.savez(path, input=IMAGES.movedim(1, -1).numpy(), **arrays)
    return path


@pytest.mark.parametrize("other", ["module", "dump"])
@pytest.mark.parametrize(("cause", "layer", "plant"), FAULTS)
def test_it_names_the_layer_and_the_cause(tmp_path, cause, layer, plant, other):
    model = network()
    plant(faulty := copy.deepcopy(model))
    if other == "dump":
        found = compare(model, dumped(faulty, tmp_path / "dump.npz"))
    else:
        before = copy.deepcopy([model.state_dict(), faulty.state_dict()])
        found = compare(model, faulty, IMAGES)
        torch.testing.assert_close([model.state_dict(), faulty.state_dict()], before, rtol=0, atol=0)
    assert (found.matches, found.cause, found.first_difference) == (False, cause, layer), found
    assert layer in str(found)


def in_keras(keras, model, *, epsilon=1e-5, permutes=True):
    layers = keras.layers
    twin = keras.Sequential([keras.Input((16, 16, 3)), layers.Conv2D(8, 3, padding="same", activation="relu")])
    for each in (layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(epsilon=epsilon), layers.ReLU()):
        twin.add(each)
    for each in (
        layers.Conv2D(6, 3, 2, "same"),
        layers.Flatten(),
        layers.Dense(12),
        layers.Dense(12, "tanh"),
        layers.Dense(5),
    ):
        twin.add(each)
    state = {name: each for name, each in model.state_dict().items() if each.dim()}
    if permutes:
        state["hidden.weight"] = state["hidden.weight"].view(12, 6, 64).transpose(1, 2).flatten(1)
    twin.set_weights([(each.permute(2, 3, 1, 0) if each.dim() == 4 else each.t()).numpy() for each in state.values()])
    return twin


def test_against_keras_with_its_own_layout_names_and_fused_layers(keras):
    model = network()
    assert (found := compare(model, in_keras(keras, model), IMAGES)).matches, found
    found = compare(model, twin := in_keras(keras, model, epsilon=1e-3), IMAGES)
    assert (found.cause, found.first_difference, found.counterpart) == ("epsilon", "norm", twin.layers[2].name)
    found = compare(twin := in_keras(keras, model, permutes=False), model, IMAGES.movedim(1, -1))
    assert (found.cause, found.first_difference) == ("channel-order", twin.layers[6].name)
    twin, model.pad, model.down.padding = in_keras(keras, model), nn.Identity(), (1, 1)
    found = compare(model, twin, IMAGES)
    assert (found.cause, found.first_difference) == ("padding", "down")


def test_against_onnx_and_a_checkpoint(tmp_path):
    model = network()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, IMAGES, tmp_path / "model.onnx", dynamo=False)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert compare(model, tmp_path / "model.onnx", IMAGES).matches
    weight_of("square", torch.t)(model)
    for other in ("model.onnx", "weights.pt"):
        found = compare(model, tmp_path / other, IMAGES)
        assert (found.cause, found.first_difference) == ("transposed-kernel", "square")


def test_a_fault_in_one_of_two_branches():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.head = nn.Linear(4, 9), nn.Linear(4, 9), nn.Linear(9, 2)

        def forward(self, x):
            return self.head(F.relu(self.left(x) + self.right(x)))

    faulty = copy.deepcopy(model := Branches())
    faulty.left.bias.detach().add_(0.01)
    found = compare(model, faulty, torch.randn(20, 4))
    assert (found.first_difference, found.cause, found.layers) == (
        "left",
        None,
        [("left", None), ("right", "right"), ("head", None)],
    )


def test_functions_samples_and_dead_models():
    inputs = torch.linspace(-1, 1, 100).view(50, 2)
    found = compare(lambda x: x, lambda x: torch.where(x > 0.93, x.flip(1), x).numpy(), inputs)
    assert (found.samples, found.other_class, found.first_difference) == ([48, 49], [48, 49], None)
    assert compare(torch.tanh, lambda x: torch.tanh(x / 255), inputs).cause == "input-scale"
    assert compare(lambda x: x, lambda x: x.softmax(1), inputs).cause == "last-activation"
    assert compare(lambda x: x.argmax(1), lambda x: x.argmax(1) + 1, inputs).cause == "labels-off-by-one"
    found = compare(torch.ones_like, torch.ones_like, inputs)
    assert (found.matches, found.is_constant, "dead" in str(found)) == (True, True, True)
    assert not compare(torch.tanh, torch.tanh, inputs).is_constant


def test_a_tolerance_of_zero_asks_for_equality():
    assert compare(torch.tanh, torch.tanh, IMAGES, tolerance=0).matches
    assert compare(torch.tanh, lambda x: x.tanh() + 1e-6, IMAGES).matches
    assert not compare(torch.tanh, lambda x: x.tanh() + 1e-6, IMAGES, tolerance=0).matches


def test_outputs_that_are_masks_or_small_labels():
    inputs = torch.linspace(-1, 1, 10).view(5, 2)
    assert compare(lambda x: x > 0, lambda x: x > 0, inputs).matches
    assert compare(lambda x: x > 0, lambda x: x > 0.2, inputs).samples == [2]
    assert compare(lambda x: (x > 0).byte(), lambda x: (x > 0).byte() + 1, inputs).cause == "labels-off-by-one"
