"""The zoo's architectures that hinge on one large operation: warping, FFTs, message passing and long attention."""

import torch
import torch.nn.functional as F
from measuring import Workload
from torch import Tensor, nn


def voxelmorph_registration() -> Workload:
    """A U-Net gives a velocity, which is integrated by scaling and squaring, and warps one scan onto the other."""
    from monai.networks.nets import VoxelMorph, VoxelMorphUNet

    def model() -> nn.Module:
        return VoxelMorph(VoxelMorphUNet(3, 2, 16, (16, 32, 32, 32), (16, 16)), half_res=True)

    def loss(model: nn.Module, moving: Tensor, fixed: Tensor) -> Tensor:
        warped, flow = model(moving, fixed)
        return F.mse_loss(warped, fixed) + 0.01 * sum(flow.diff(dim=dim).square().mean() for dim in (2, 3, 4))

    scans = [F.interpolate(torch.rand(1, 1, 20, 24, 20), (128, 144, 128), mode="trilinear") for _ in range(2)]
    return Workload(model, scans, loss)


class _FourierLayer(nn.Module):
    """Mixes the channels of the lowest modes, beside a pointwise path."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes, self.pointwise = modes, nn.Conv3d(width, width, 1)
        self.weights = nn.Parameter(torch.randn(4, width, width, modes, modes, modes, 2) / width**2)

    def forward(self, x: Tensor) -> Tensor:
        spectrum, low, high = torch.fft.rfftn(x, dim=(2, 3, 4)), slice(self.modes), slice(-self.modes, None)
        mixed = torch.zeros_like(spectrum)
        corners = [(..., a, b, low) for a in (low, high) for b in (low, high)]
        for corner, weight in zip(corners, torch.view_as_complex(self.weights), strict=True):
            mixed[corner] = torch.einsum("bixyz,ioxyz->boxyz", spectrum[corner], weight)
        return F.gelu(torch.fft.irfftn(mixed, x.shape[2:]) + self.pointwise(x))


def fourier_neural_operator() -> Workload:
    def model() -> nn.Module:
        layers = [_FourierLayer(20, 8) for _ in range(4)]
        return nn.Sequential(nn.Conv3d(4, 20, 1), *layers, nn.Conv3d(20, 128, 1), nn.GELU(), nn.Conv3d(128, 1, 1))

    inputs = [torch.randn(1, channels, 112, 112, 112) for channels in (4, 1)]
    return Workload(model, inputs, lambda model, x, y: F.mse_loss(model(x), y))


class _GraphAttention(nn.Module):
    """A softmax over each node's incoming edges weighs their messages."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.project, self.attention = nn.Linear(width, width), nn.Parameter(torch.randn(2, heads, width // heads) / 4)

    def forward(self, nodes: Tensor, source: Tensor, target: Tensor) -> Tensor:
        features = self.project(nodes).unflatten(1, self.attention.shape[1:])
        sent, received = ((features * each).sum(-1) for each in self.attention)
        scores = F.leaky_relu(sent[source] + received[target], 0.2)
        where = target[:, None].expand_as(scores)
        peaks = torch.zeros_like(sent).scatter_reduce_(0, where, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / torch.zeros_like(sent).index_add_(0, target, weights)[target]
        messages = features[source] * weights[..., None]
        return F.elu(torch.zeros_like(features).index_add_(0, target, messages).flatten(1))


def graph_attention() -> Workload:
    def loss(model: nn.ModuleList, nodes: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        for layer in model:
            nodes = layer(nodes, *edges)
        return F.cross_entropy(nodes, labels)

    inputs = [torch.randn(100_000, 64), torch.randint(100_000, (2, 3_000_000)), torch.randint(64, (100_000,))]
    return Workload(lambda: nn.ModuleList(_GraphAttention(64, 4) for _ in range(2)), inputs, loss)


def diffusion_unet() -> Workload:
    from monai.networks.nets import DiffusionModelUNet

    def model() -> nn.Module:
        network = DiffusionModelUNet(2, 3, 3, 1, (32, 64, 64), (False, True, True), num_head_channels=32)
        for parameter in network.parameters():  # Its last layers start at zero, which would hide every gradient.
            if not parameter.any():
                nn.init.normal_(parameter, std=0.02)
        return network

    def loss(model: nn.Module, pictures: Tensor) -> Tensor:
        noise, steps = torch.randn_like(pictures), torch.randint(1000, (len(pictures),), device=pictures.device)
        signal = (steps / 1000 * torch.pi / 2).cos().view(-1, 1, 1, 1)
        return F.mse_loss(model(signal * pictures + (1 - signal**2).sqrt() * noise, steps), noise)

    return Workload(model, [torch.rand(4, 3, 128, 128)], loss)


def smollm2_with_lora() -> Workload:
    """The shape of SmolLM2-135M, with random weights, on 4,096 tokens."""
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    def model() -> nn.Module:
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49_152}
        config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
        lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(LlamaForCausalLM(config), lora).train()

    def loss(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return Workload(model, [torch.randint(49_152, (1, 4096))], loss, torch.optim.AdamW)


LARGE_OPERATIONS = {
    each.__name__: each
    for each in (voxelmorph_registration, fourier_neural_operator, graph_attention, diffusion_unet, smollm2_with_lora)
}
