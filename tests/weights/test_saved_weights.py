"""The weights file, judged by the safetensors library."""

from pathlib import Path

import fresh_process
import pytest
import safetensors.torch
import torch

from outsize.weights import safetensors_file

FROZEN = Path(__file__).parents[1] / "frozen" / "weights-v1.safetensors"


def awkward_state():
    tied = torch.arange(6.0).view(2, 3)
    return {
        "mask": torch.tensor([True, False, True]),
        "encoder.weight": tied,
        "decoder.weight": tied,
        "transposed": tied.T.to(torch.bfloat16),
        "every other": torch.arange(6, dtype=torch.float64)[::2],
        'größe "0"': torch.tensor(7),
        "empty": torch.empty(0, 4),
    }


@pytest.mark.parametrize("frozen", [True, False])
def test_awkward_tensors_open_whole(frozen, tmp_path):
    path = FROZEN if frozen else tmp_path / "model.safetensors"
    if not frozen:
        safetensors_file.save(awkward_state(), path)
    torch.testing.assert_close(safetensors.torch.load_file(path), awkward_state(), rtol=0, atol=0)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["outsize.weights"] == "1"


def test_what_the_format_cannot_hold_is_named(tmp_path):
    with pytest.raises(TypeError, match="'extra', a dict"):
        safetensors_file.save({"extra": {}}, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_tensor_larger_than_the_limit_is_saved_inside_it(tmp_path):
    found = fresh_process.run(
        """
        from pathlib import Path
        from outsize.weights.safetensors_file import save
        base = start_measuring()
        with outsize.budget(base + 60 * MIB):
            save({"weight": torch.rand(5000, 8000).T}, Path("model.safetensors"))
        answer(peak=status("VmHWM") - base)
        """,
        tmp_path,
    )
    assert found["peak"] <= 60 * 2**20
    assert torch.equal(safetensors.torch.load_file(tmp_path / "model.safetensors")["weight"], torch.rand(5000, 8000).T)


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_newer_types_go_both_ways(tmp_path, dtype):
    bits = torch.arange(6, dtype=torch.uint8).view(2, 3)
    safetensors.torch.save_file({"a": bits.view(getattr(torch, dtype))}, tmp_path / "theirs")
    read = safetensors_file.File(tmp_path / "theirs").tensors["a"].read()
    safetensors_file.save({"a": read}, tmp_path / "ours")
    for found in (read, safetensors.torch.load_file(tmp_path / "ours")["a"]):
        assert (found.dtype, found.view(torch.uint8).tolist()) == (getattr(torch, dtype), bits.tolist())


def test_a_type_that_torch_lacks_is_not_called_damage(tmp_path):
    header = b'{"a":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}}'
    (tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(ValueError, match=r"^(?!.*damaged).*F6_E2M3.*Upgrade"):
        safetensors_file.File(tmp_path / "a")
