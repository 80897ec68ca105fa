import copy
import dataclasses
import json
import warnings
import zipfile

import fresh_process
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from typer.testing import CliRunner

from outsize import Job, WeightsError, average, fit, load_weights
from outsize.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def saved(folder, states):
    paths = [folder / f"{at}.safetensors" for at in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save_file(state, path)
    return paths


@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(any),
    st.sampled_from([(), (0,), (5,), (3, 4), (2**18 + 3,)]),
)
def test_it_is_the_fp64_mean_rounded_once(tmp_path_factory, dtype, weights, shape):
    folder, start = tmp_path_factory.mktemp("files"), 100 * torch.randn(shape)
    values = [(start + torch.randn(shape)).to(dtype) for _ in weights]
    average(saved(folder, [{"w": each} for each in values]), folder / "mean.safetensors", weights=weights)
    truth = sum(weight * each.double() for weight, each in zip(weights, values, strict=True)) / sum(weights)
    found = load_file(folder / "mean.safetensors")["w"]
    assert found.dtype == dtype
    torch.testing.assert_close(
        found.double(), truth, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-7 * (dtype == torch.half) + 1e-12
    )


def test_every_way_of_saving_goes_together(tmp_path):
    start = nn.Sequential(nn.Conv2d(70, 500, 3), nn.BatchNorm2d(500))
    states = [{k: v + at * 1e-3 if v.dim() else v + at for k, v in start.state_dict().items()} for at in range(6)]
    torch.save(
        {k: v.to(memory_format=torch.channels_last) if v.dim() == 4 else v for k, v in states[0].items()},
        tmp_path / "0",
    )
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in states[1].items()}}, tmp_path / "1")
    torch.save(states[2], tmp_path / "2", _use_new_zipfile_serialization=False)
    save_file(states[3], tmp_path / "3")
    torch.save(states[4], tmp_path / "packed")
    with zipfile.ZipFile(tmp_path / "packed") as old, zipfile.ZipFile(tmp_path / "4", "w") as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    (tmp_path / "5").mkdir()
    for name, tensor in states[5].items():
        save_file({name: tensor}, tmp_path / "5" / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in states[5]}}
    (tmp_path / "5/model.safetensors.index.json").write_text(json.dumps(index))
    result = average([tmp_path / str(at) for at in range(6)], tmp_path / "mean.safetensors")
    truth = {
        k: torch.stack([each[k].double() for each in states]).mean(0).float() if v.dim() else v
        for k, v in states[0].items()
    }
    torch.testing.assert_close(load_file(result.path), truth, rtol=2e-7, atol=0)
    assert (result.copied, sorted(tmp_path.glob(".*"))) == (["1.num_batches_tracked"], [])


def test_quantized_weights_are_refused(tmp_path):
    files = saved(tmp_path, [{"weight": torch.full((2, 2), value, dtype=torch.int8)} for value in (1, 3)])
    with pytest.raises(ValueError, match="'weight' is a matrix of whole numbers"):
        average(files, tmp_path / "mean.safetensors")
    assert average(files, tmp_path / "mean.safetensors", copy="weight").copied == ["weight"]


def test_what_must_not_be_averaged_is_not(tmp_path):
    model = nn.Sequential(spectral_norm(nn.Linear(9, 9)), nn.utils.spectral_norm(nn.Linear(9, 9)))
    first = model.state_dict() | {
        "mask": torch.tensor([0.1, -torch.inf]),
        "ids": torch.arange(3),
        "codebook": torch.ones(2),
    }
    second = {name: tensor + (name != "mask") for name, tensor in first.items()}
    with pytest.warns(UserWarning, match="'ids' holds whole numbers that differ"):
        result = average(saved(tmp_path, [first, second, second]), tmp_path / "mean.safetensors", copy="code*")
    same = {name for name, tensor in load_file(result.path).items() if torch.equal(tensor, first[name])}
    vectors = {"0.parametrizations.weight.0._u", "0.parametrizations.weight.0._v", "1.weight_u", "1.weight_v"}
    assert same == {"mask", "ids", "codebook", *vectors}


def test_it_warns_of_different_starts_and_not_of_different_training(tmp_path):
    def trained(seed, data_seed):
        data = torch.randn(200, 20, generator=torch.Generator().manual_seed(data_seed))
        job = Job(
            lambda: nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5)),
            (data, data[:, :5].argmax(1)),
            batch_size=20,
            loss=F.cross_entropy,
            optimizer=lambda parameters: torch.optim.Adam(parameters, 3e-3),
            seed=seed,
        )
        return fit(job, epochs=5, run_dir=tmp_path / f"{seed}-{data_seed}").weights_path.parent

    first = trained(0, 0)
    assert average([first, trained(0, 1)], tmp_path / "mean.safetensors").notes == []
    with pytest.warns(UserWarning, match=r"1-0.* share no starting point"):
        average([first, trained(1, 0)], tmp_path / "mean.safetensors")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": torch.ones(3)}, r"'w' is \[2\] of float32 in .*0.safetensors and \[3\] of float32 in .*1.safetensors"),
        ({"w": torch.ones(2).half()}, "of float16"),
        ({"w": torch.ones(2), "extra": torch.ones(1)}, "'extra' is missing in"),
        ({"w": torch.tensor([1, torch.nan])}, r"'w' is not finite in .*1.safetensors"),
    ],
)
def test_a_mismatch_names_the_tensor_and_leaves_the_old_result(tmp_path, other, message):
    (out := tmp_path / "mean.safetensors").write_text("old")
    with pytest.raises(WeightsError, match=message):
        average(saved(tmp_path, [{"w": torch.ones(2)}, other]), out)
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("old", 3)


def test_batch_norms_are_refreshed_as_torch_does_it(tmp_path):
    model, data = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), 3 + torch.randn(40, 4)
    paths = saved(tmp_path, [{k: v * factor for k, v in model.state_dict().items()} for factor in (1, 3)])
    job = Job(
        lambda: copy.deepcopy(model),
        (data, data),
        batch_size=10,
        shuffle=False,
        loss=lambda o, t: o.sum(),
        optimizer=torch.optim.SGD,
    )
    result = average(paths, tmp_path / "fresh.safetensors", refresh=job)
    load_weights(model, average(paths, tmp_path / "stale.safetensors").path)
    torch.optim.swa_utils.update_bn(data.split(10), model)
    torch.testing.assert_close(load_file(result.path), dict(model.state_dict()))
    assert result.refreshed == 1
    with pytest.raises(WeightsError, match="does not fit"):
        average(paths, result.path, refresh=dataclasses.replace(job, model=nn.Linear(4, 4)))
    torch.testing.assert_close(load_file(result.path), dict(model.state_dict()))


def test_a_damaged_file_of_torch_is_refused(tmp_path):
    torch.save({"w": torch.ones(999)}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"\x80\x3f", b"\x81\x3f", 1))
    with pytest.raises(WeightsError, match="checksum"):
        average([path], tmp_path / "mean.safetensors")


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5", ".safetensors"])
def test_keras_reads_the_mean_of_its_files(keras, tmp_path, suffix):
    def build():
        layers = [
            keras.layers.Dense(30),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.0),
            keras.layers.Dense(2),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", keras.losses.MeanSquaredError())
        return model

    models, data = [build(), build()], (np.random.rand(8, 4).astype("float32"), np.random.rand(8, 2).astype("float32"))
    models[1].set_weights(models[0].get_weights())
    paths, out, found = [tmp_path / f"{at}{suffix}" for at in range(2)], tmp_path / f"mean{suffix}", build()
    for steps, (model, path) in enumerate(zip(models, paths, strict=True), 1):
        fit(Job(model, data, batch_size=4), steps=steps, run_dir=path if suffix == ".safetensors" else None)
        with warnings.catch_warnings(action="ignore"):
            {".weights.h5": model.save_weights, ".safetensors": str}.get(suffix, model.save)(path)
    truth = [(a + b) / 2 for a, b in zip(*(model.get_weights() for model in models), strict=True)]
    for job in (None, Job(build, data, batch_size=8)):
        average(paths, out, refresh=job)
        with warnings.catch_warnings(action="ignore"):
            load_weights(found, out) if suffix == ".safetensors" else found.load_weights(out)
        torch.testing.assert_close(found.get_weights(), truth)
        hidden = data[0] @ truth[0] + truth[1]
        truth[4:6] = hidden.mean(0), hidden.var(0)


@pytest.mark.slow
def test_files_far_larger_than_its_peak(tmp_path):
    for at in range(2):
        state = {"w": torch.full((8192, 6000), float(at))}
        (save_file, torch.save)[at](state, tmp_path / str(at))
    code = """
    base = start_measuring()
    outsize.average(["0", "1", "0", "1"], "mean.safetensors")
    answer(peak=status("VmHWM") - base)
    """
    assert fresh_process.run(code, tmp_path)["peak"] < state["w"].nbytes / 2
    assert list(load_file(tmp_path / "mean.safetensors")["w"].aminmax()) == [0.5, 0.5]


def test_the_command(tmp_path):
    def invoke(*options):
        return CliRunner().invoke(app, ["average", *map(str, [*paths, *options])])

    paths, out = saved(tmp_path, [{"w": torch.zeros(2)}, {"w": torch.ones(2)}]), tmp_path / "new/mean.safetensors"
    assert json.loads(invoke("-o", out, "--weights", "1, 3", "--json").stdout)["averaged"] == ["w"]
    assert load_file(out)["w"].tolist() == [0.75, 0.75]
    for options, code, message in [
        (["--weights", "1"], 2, "one number for each of the 2"),
        (["--weights", "1;2"], 2, "commas"),
        (["--weights", "1,-1"], 2, "none below 0"),
        (["--copy", "v*"], 1, "No tensor"),
        (["-o", tmp_path / "mean.pt"], 1, "is saved as .safetensors"),
    ]:
        assert ((done := invoke("-o", out, *options)).exit_code, message in done.stderr) == (code, True)
