import json
from pathlib import Path

import fresh_process
import pytest
import safetensors.torch
import torch
from torch import nn

from outsize import WeightsError, load_weights
from outsize.weights import safetensors_file


def make_model(classes=3):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, classes))
    model[1].weight = model[0].weight
    return model


def sharded(model, path):
    shards = {
        f"part-{at}.safetensors": {name: each.clone()} for at, (name, each) in enumerate(model.state_dict().items())
    }
    for name, tensors in shards.items():
        safetensors.torch.save_file(tensors, path.with_name(name))
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    path.with_name("model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    return path.parent


def from_a_gpu(model, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(model.state_dict(), path)


@pytest.mark.parametrize(
    "save",
    [
        safetensors.torch.save_model,  # It leaves out all but one of the tied names.
        sharded,
        from_a_gpu,
        lambda model, path: torch.save({"epoch": 3, "state_dict": nn.DataParallel(model).state_dict()}, path),
        lambda model, path: torch.save(model.double().state_dict(), path, _use_new_zipfile_serialization=False),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_weights_load_however_they_were_saved(tmp_path, save, is_wrapped):
    source, model = make_model(), make_model()
    path = save(source, tmp_path / "weights") or tmp_path / "weights"
    assert load_weights(nn.DataParallel(model) if is_wrapped else model, path) == {}
    torch.testing.assert_close(model.state_dict(), source.float().state_dict(), rtol=0, atol=0)
    assert model[1].weight is model[0].weight


def test_what_does_not_fit_is_refused_or_skipped(tmp_path):
    source, model = make_model(), make_model(classes=7).append(nn.PReLU())
    torch.save(source.state_dict() | {"old": torch.ones(1)}, path := tmp_path / "a.pth")
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(WeightsError, match=r"(?s)'3.weight' is \[3, 5\] in the file and \[7, 5\].*strict=False"):
        load_weights(model, path)
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert set(load_weights(model, path, strict=False)) == {"3.weight", "3.bias", "4.weight", "old"}
    assert model[0].weight.equal(source[0].weight)


def test_a_file_of_version_1_loads():
    model = nn.ModuleDict({"encoder": nn.Linear(3, 2, bias=False)})
    load_weights(model, Path(__file__).parents[1] / "frozen/weights-v1.safetensors", strict=False)
    assert model.encoder.weight.flatten().tolist() == list(range(6))


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def flipped(path):
    safetensors_file.save(make_model().state_dict(), path)
    path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.pt", lambda path: None, "does not exist"),
        ("a", Path.mkdir, "holds no checkpoint"),
        ("a.pt", Path.touch, "is damaged, or is none of"),
        ("a.pt", lambda path: torch.save({"w": Bomb()}, path), "could run code"),
        ("a.pt", lambda path: torch.save([1], path), "holds no `state_dict`"),
        ("a.safetensors", flipped, "fails its checksum"),
        (
            "a.safetensors",
            lambda path: path.write_bytes(safetensors.torch.save({"w": torch.ones(9)})[:-1]),
            "cut short",
        ),
        ("a.safetensors", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("a.json", lambda path: path.write_text('{"weight_map": {"w": "../b"}}'), "files beside it"),
        ("a.keras", Path.touch, "not a Keras model"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(WeightsError, match=message):
        load_weights(make_model(), tmp_path / name)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_tensor_larger_than_the_limit_is_loaded_inside_it(tmp_path, save):
    save({"weight": (weight := torch.rand(5000, 8000))}, tmp_path / "weights")
    found = fresh_process.run(
        """
        load_weights, base = outsize.load_weights, start_measuring()
        with outsize.budget(base + 60 * MIB):
            load_weights(model := nn.Linear(8000, 5000, bias=False), "weights")
            answer(corner=model.weight[-1, -3:].tolist(), mean=model.weight.mean().item(), peak=status("VmHWM") - base)
        """,
        tmp_path,
    )
    assert (found["corner"], found["mean"]) == (weight[-1, -3:].tolist(), pytest.approx(weight.mean().item()))
    assert found["peak"] <= 60 * 2**20
