"""The zoo: architectures as their libraries ship them, and three that no library has."""

import os
import random
from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from measuring import Workload
from torch import Tensor, nn

ARCHITECTURES: dict[str, Callable[[], Workload]] = {}


def listed(workload: Callable[[], Workload]) -> Callable[[], Workload]:
    ARCHITECTURES[workload.__name__] = workload
    return workload


# MONAI


def _segmenting(name: str, side: int, *arguments, **options) -> Workload:
    from monai.losses import DiceCELoss
    from monai.networks import nets

    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    inputs = [torch.randn(1, 1, side, side, side), torch.randint(3, (1, 1, side, side, side))]
    return Workload(lambda: getattr(nets, name)(*arguments, **options), inputs, lambda model, x, y: loss(model(x), y))


@listed
def monai_residual_unet() -> Workload:
    return _segmenting("UNet", 160, 3, 1, 3, (16, 32, 64), (2, 2), num_res_units=2, dropout=0.1)


@listed
def monai_segresnet() -> Workload:
    return _segmenting("SegResNet", 96, 3, 8, 1, 3, dropout_prob=0.2)


@listed
def monai_dynunet() -> Workload:
    return _segmenting("DynUNet", 96, 3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[12, 24, 48, 96])


@listed
def monai_attention_unet() -> Workload:
    return _segmenting("AttentionUnet", 96, 3, 1, 3, (12, 24, 48), (2, 2))


@listed
def monai_vnet() -> Workload:
    return _segmenting("VNet", 48, 3, 1, 3)


@listed
def monai_unetr() -> Workload:
    return _segmenting("UNETR", 80, 1, 3, (80,) * 3, hidden_size=384, mlp_dim=1536, num_heads=6)


@listed
def monai_swin_unetr() -> Workload:
    return _segmenting("SwinUNETR", 64, 1, 3, feature_size=12)


@listed
def monai_densenet() -> Workload:
    from monai.networks.nets import DenseNet121

    inputs = [torch.randn(8, 3, 224, 224), torch.randint(10, (8,))]
    return Workload(lambda: DenseNet121(2, 3, 10), inputs, lambda model, x, y: F.cross_entropy(model(x), y))


@listed
def monai_variational_autoencoder() -> Workload:
    from monai.networks.nets import VarAutoEncoder

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        restored, mean, log_variance, _ = model(x)
        return F.mse_loss(restored, x) - 1e-3 * (1 + log_variance - mean.square() - log_variance.exp()).mean()

    shape = (1, 128, 128, 128)
    return Workload(lambda: VarAutoEncoder(3, shape, 1, 16, (16, 32, 32), (2, 2, 2)), [torch.rand(4, *shape)], loss)


@listed
def monai_gan_with_gradient_penalty() -> Workload:
    from monai.networks.nets import Critic, Generator

    def model() -> nn.Module:
        generator = Generator((32,), (32, 32, 32), (32, 16, 1), (2, 2, 2))
        return nn.ModuleList([generator, Critic((1, 256, 256), (16, 32, 64), (2, 2, 2))])

    def loss(model: nn.ModuleList, real: Tensor) -> Tensor:
        generator, critic = model
        fake = generator(torch.randn(len(real), 32, device=real.device))
        mixed = torch.lerp(real, fake.detach(), torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        return (critic(fake) - critic(real)).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return Workload(model, [torch.randn(16, 1, 256, 256)], loss)


# Transformers


def _from_configuration(name: str, inputs: dict[str, Tensor], **settings) -> Workload:
    import transformers

    kind = getattr(transformers, name)
    return Workload(
        lambda: kind(kind.config_class(**settings)).train(),
        list(inputs.values()),
        lambda model, *tensors: model(**dict(zip(inputs, tensors, strict=True))).loss,
    )


def _text(name: str, batch: int, length: int, **settings) -> Workload:
    tokens = torch.randint(3, 30_000, (batch, length))
    return _from_configuration(name, {"input_ids": tokens, "labels": tokens.clone()}, **settings)


def _pictures(name: str, batch: int, **settings) -> Workload:
    inputs = {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(2, (batch,))}
    return _from_configuration(name, inputs, **settings)


_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}


@listed
def bert() -> Workload:
    return _text("BertForMaskedLM", 4, 384, **_SMALL)


@listed
def llama() -> Workload:
    return _text("LlamaForCausalLM", 2, 768, **_SMALL, num_key_value_heads=2)


@listed
def mixtral_mixture_of_experts() -> Workload:
    return _text("MixtralForCausalLM", 4, 320, **_SMALL, num_key_value_heads=2, output_router_logits=True)


@listed
def t5_encoder_decoder() -> Workload:
    return _text("T5ForConditionalGeneration", 4, 256, d_model=256, d_ff=1024, num_layers=3, decoder_start_token_id=0)


@listed
def mamba() -> Workload:
    return _text("MambaForCausalLM", 8, 96, hidden_size=256, num_hidden_layers=3)


@listed
def vit() -> Workload:
    return _pictures("ViTForImageClassification", 32, **_SMALL | {"num_hidden_layers": 8})


@listed
def swin() -> Workload:
    return _pictures("SwinForImageClassification", 8)


@listed
def convnext() -> Workload:
    return _pictures("ConvNextForImageClassification", 8, drop_path_rate=0.1)


@listed
def segformer() -> Workload:
    inputs = {"pixel_values": torch.randn(2, 3, 512, 512), "labels": torch.randint(20, (2, 512, 512))}
    return _from_configuration("SegformerForSemanticSegmentation", inputs, num_labels=20)


@listed
def wav2vec2_with_ctc() -> Workload:
    inputs = {"input_values": torch.randn(4, 128_000), "labels": torch.randint(1, 32, (4, 40))}
    settings = {"conv_dim": [192] * 7, "mask_time_prob": 0.0}  # Its masks come from NumPy, unseeded.
    return _from_configuration("Wav2Vec2ForCTC", inputs, **_SMALL, **settings)


# Keras


def _keras(build: Callable[[ModuleType], nn.Module], inputs: Tensor) -> Workload:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    keras.utils.set_random_seed(0)
    loss = keras.losses.SparseCategoricalCrossentropy()
    labels = torch.randint(10, (len(inputs),))
    return Workload(lambda: build(keras), [inputs, labels], lambda model, x, y: loss(y, model(x, training=True)))


def _application(name: str, batch: int) -> Workload:
    def build(keras: ModuleType) -> nn.Module:
        return getattr(keras.applications, name)(weights=None, classes=10, input_shape=(224, 224, 3))

    return _keras(build, torch.rand(batch, 224, 224, 3))


@listed
def keras_mobilenet() -> Workload:
    return _application("MobileNetV2", 8)


@listed
def keras_efficientnet() -> Workload:
    return _application("EfficientNetB0", 6)


@listed
def keras_xception() -> Workload:
    return _application("Xception", 6)


@listed
def keras_recurrent() -> Workload:
    def build(keras: ModuleType) -> nn.Module:
        layers = keras.layers
        recurrent = [layers.Bidirectional(layers.LSTM(128, return_sequences=True)), layers.GRU(128, dropout=0.1)]
        return keras.Sequential(
            [keras.Input((100,), dtype="int64"), layers.Embedding(5000, 128), *recurrent, layers.Dense(10, "softmax")]
        )

    return _keras(build, torch.randint(5000, (512, 100)))


@listed
def keras_convolutional_lstm() -> Workload:
    def build(keras: ModuleType) -> nn.Module:
        layers = keras.layers
        head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
        return keras.Sequential([keras.Input((16, 128, 128, 1)), layers.ConvLSTM2D(16, 3, padding="same"), *head])

    return _keras(build, torch.rand(4, 16, 128, 128, 1))


# Plain torch


@listed
def stacked_lstm() -> Workload:
    def model() -> nn.Module:
        return nn.LSTM(64, 128, num_layers=6, dropout=0.1)

    return Workload(model, [torch.randn(200, 96, 64)], lambda model, x: (model(x)[0][..., :64] - x).square().mean())


class _Tree(nn.Module):
    """Merges its leaves along a tree that has another shape at each step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.merge, self.shapes = nn.Linear(2 * width, 3 * width), random.Random(0)

    def forward(self, leaves: Tensor) -> Tensor:
        if len(leaves) == 1:
            return leaves[0]
        cut = self.shapes.randrange(1, len(leaves))
        left, right = self(leaves[:cut]), self(leaves[cut:])
        new, keep_left, keep_right = self.merge(torch.cat([left, right], -1)).chunk(3, -1)
        return new.tanh() + keep_left.sigmoid() * left + keep_right.sigmoid() * right


@listed
def tree() -> Workload:
    return Workload(lambda: _Tree(64), [torch.randn(200, 3000, 64)], lambda model, x: model(x).square().mean())


@listed
def wide_and_shallow() -> Workload:
    def model() -> nn.Module:
        return nn.Sequential(nn.Linear(64, 400_000), nn.GELU(), nn.Dropout(0.1), nn.Linear(400_000, 10))

    inputs = [torch.randn(128, 64), torch.randint(10, (128,))]
    return Workload(model, inputs, lambda model, x, y: F.cross_entropy(model(x), y), torch.optim.Adam)
