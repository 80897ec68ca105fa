"""Embeddings, attention and optimizers that take every parameter at once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cases import seeds, shapes, tensors
from forcing import check_tiled, in_large_storage, tiling_everything
from hypothesis import given
from hypothesis import strategies as st


@given(st.data(), st.sampled_from([None, 0]), seeds)
def test_embedding(data, padding, seed):
    table = data.draw(tensors(data.draw(shapes(2, 2))))
    inputs = [torch.randint(len(table), data.draw(shapes(1, 2))), table]
    check_tiled(lambda *x: F.embedding(*x, padding), inputs, "embedding embedding_dense_backward", seed)


@given(st.data(), seeds)
def test_index_select(data, seed):
    table = data.draw(tensors(data.draw(shapes())))
    dim = data.draw(st.integers(-table.dim(), table.dim() - 1))
    inputs = [table, torch.randint(table.shape[dim], [7])]
    check_tiled(lambda table, index: table.index_select(dim, index), inputs, "index_select", seed)


def test_an_index_out_of_range_is_still_an_error():
    with tiling_everything(), pytest.raises(IndexError):
        F.embedding(torch.tensor([1, 5]), in_large_storage(torch.ones(5, 3)))


@given(st.data(), st.sampled_from(["none", "shared", "own", "boolean"]), st.booleans(), st.integers(1, 2), seeds)
def test_attention(data, masking, is_causal, group, seed):
    batch, heads, queries, keys, width = data.draw(shapes(5, 5, least=2, most=5))
    sizes = [(queries, heads * group), (keys, heads), (keys, heads)]
    inputs = [torch.randn(batch, *each, width).transpose(1, 2).requires_grad_() for each in sizes]
    masks = {
        "shared": torch.randn(queries, keys),
        "own": torch.randn(batch, 1, queries, keys),
        "boolean": torch.rand(heads * group, queries, keys)[None] > 0.6,  # Some rows see no key.
    }
    inputs += [masks[masking]] if masking in masks else []
    name = "_scaled_dot_product_flash_attention_for_cpu"
    check_tiled(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal, enable_gqa=True),
        inputs,
        f"{name} {name}_backward",
        seed,
    )


@pytest.mark.parametrize("value", [torch.finfo().min, -1e9, -1e3])
@pytest.mark.parametrize("seed", range(4))
def test_attention_with_padded_rows_as_hugging_face_masks_them(value, seed):
    query, key, mask = torch.randn(1, 4, 9, 4), torch.randn(1, 2, 30, 4), torch.zeros(9, 30)
    mask[:3], mask[3:, :20] = value, value
    plain = F.scaled_dot_product_attention(query, key, key + 1, mask, enable_gqa=True)
    with tiling_everything(seed):
        ours = F.scaled_dot_product_attention(in_large_storage(query), key, key + 1, mask, enable_gqa=True)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "operator"),
    [
        ("AdamW", {"foreach": True}, "_foreach_addcdiv_"),
        ("RMSprop", {"foreach": True, "momentum": 0.5}, "_foreach_sqrt"),
        ("AdamW", {"fused": True, "amsgrad": True}, "_fused_adamw_"),
        ("SGD", {"fused": True, "momentum": 0.9}, "_fused_sgd_"),
        ("Adagrad", {"fused": True}, "_fused_adagrad_"),
    ],
)
def test_optimizers_over_all_parameters(name, options, operator):
    def train(model):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        for step in range(3):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, step + 1.0) + parameter.detach()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0, foreach=True)
            optimizer.step()
        return model.state_dict()

    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.Linear(200, 500))
    plain = train(copy.deepcopy(model))
    with tiling_everything() as tiled:
        ours = train(model)
    assert operator in tiled
    torch.testing.assert_close(ours, plain)
