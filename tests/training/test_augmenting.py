"""Outside of training, a sample is prepared and not augmented."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outsize import Augment, Job, Loader, fit, load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
generator = torch.Generator().manual_seed(0)
IMAGES = F.interpolate(torch.rand(12, 3, 4, 4, generator=generator), 12, mode="bilinear")
LABELS = torch.arange(12) % 2
SAMPLES = list(zip(IMAGES, LABELS.tolist(), strict=True))


def model():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))


def job_with(**options):
    options = {"data": SAMPLES, "validation": SAMPLES, "batch_size": 4, "loss": F.cross_entropy} | options
    return Job(options.pop("model", model), optimizer=lambda each: torch.optim.SGD(each, 0.1), **options)


def of_input(*steps):
    def transform(sample):
        input = sample[0]
        for step in steps:
            input = step(input)
        return input, sample[1]

    return transform


def scaled(image):
    return 4 * image - 2


def flipped(image):
    return image.flip(-1) if random.random() < 0.7 else image


def jittered(image):
    return image * torch.empty(()).uniform_(0.5, 1.5) + 0.3 * torch.randn_like(image)


def noisy(image):
    return image + torch.from_numpy(np.random.normal(0, 0.1, image.shape)).float()


def shifted(image):
    top, left = np.random.randint(9, size=2)
    return F.pad(image, [4] * 4)[:, top : top + 12, left : left + 12]


def of_monai():
    from monai.transforms import Compose, Lambda, RandAdjustContrast, RandRotate, ToTensor

    return Compose([RandRotate(1, prob=1), Lambda(scaled), RandAdjustContrast(1), ToTensor(track_meta=False)])


def of_torchio():
    import torchio

    steps = torchio.Compose([torchio.RandomNoise(), torchio.Lambda(scaled), torchio.RandomFlip()])
    return lambda image: steps(image[..., None])[..., 0]


def of_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    return v2.Compose([v2.ColorJitter(0.5), v2.RandomRotation(30), v2.Normalize([0.5] * 3, [0.25] * 3)])


def mixup(batch):
    share = np.random.beta(1, 1)
    return share * scaled(batch[0]) + (1 - share) * scaled(batch[0]).roll(1, 0), batch[1]


WAYS = {
    "augment": lambda: ({"transform": of_input(scaled), "augment": of_input(noisy, flipped)}, scaled),
    "Augment": lambda: ({"transform": of_input(scaled), "augment": Augment(rotate=40)}, scaled),
    "a flip": lambda: ({"transform": of_input(flipped)}, torch.clone),
    "NumPy's noise": lambda: ({"transform": of_input(noisy, flipped)}, torch.clone),
    "scaling and a flip": lambda: ({"transform": of_input(scaled, flipped)}, scaled),
    "scaling and torch's noise": lambda: ({"transform": of_input(flipped, jittered, scaled)}, scaled),
    "a swap of channels": lambda: ({"transform": of_input(lambda x: x.flip(0), flipped)}, lambda x: x.flip(-3)),
    "a shift in padding": lambda: ({"transform": of_input(shifted, flipped, scaled)}, scaled),
    "one class alone": lambda: ({"transform": lambda each: of_input(flipped)(each) if each[1] else each}, torch.clone),
    "each of a batch": lambda: (
        {"batch_transform": of_input(scaled, lambda x: torch.stack(list(map(flipped, x))))},
        scaled,
    ),
    "a batch": lambda: ({"batch_transform": of_input(scaled, jittered, flipped)}, scaled),
    "Augment in a function": lambda: ({"batch_transform": of_input(Augment(rotate=40), scaled)}, scaled),
    "MONAI": lambda: ({"transform": of_input(of_monai())}, scaled),
    "TorchIO": lambda: ({"transform": of_input(of_torchio())}, scaled),
    "torchvision": lambda: ({"transform": of_input(of_torchvision())}, scaled),
}


@pytest.mark.parametrize("name", WAYS)
def test_validation_and_prediction_get_what_is_not_random(name, tmp_path):
    options, prepare = WAYS[name]()
    run = fit(job := job_with(**options), epochs=1, run_dir=tmp_path)
    truth = run.model(prepare(IMAGES)).detach()
    assert (run.validation_losses[3], run.notes) == (pytest.approx(F.cross_entropy(truth, LABELS).item(), abs=1e-6), [])
    torch.testing.assert_close(load(tmp_path, job=job)(IMAGES), truth)
    assert run.losses.tolist() != fit(job_with(transform=of_input(prepare)), epochs=1).losses.tolist()
    assert run.losses.tolist() == fit(job_with(**WAYS[name]()[0], validation=None), epochs=1).losses.tolist()


def test_keras_layers_augment_in_training_alone(keras, tmp_path):
    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.Rescaling(4, -2)])
    run = fit(job := job_with(batch_transform=of_input(layers)), epochs=1, run_dir=tmp_path)
    torch.testing.assert_close(load(tmp_path, job=job)(IMAGES), run.model(scaled(IMAGES)))


def test_what_cannot_be_parted_is_held_to_one_draw_and_says_so(tmp_path):
    run = fit(job := job_with(transform=of_input(scaled, noisy, flipped)), epochs=1, run_dir=tmp_path)
    assert "Move what is random to `augment`" in run.notes[0]
    with pytest.warns(UserWarning, match="`augment`"):
        found = load(tmp_path, job=job)(IMAGES[[0, 0, 1]])
    assert torch.equal(found[0], found[1])
    torch.testing.assert_close(found[1:], run.model(scaled(IMAGES[:2])), atol=0.2, rtol=0)


@pytest.mark.filterwarnings("ignore:The `batch_transform` both")
def test_no_prediction_is_mixed_with_another(tmp_path):
    run = fit(job := job_with(batch_transform=mixup), steps=1, run_dir=tmp_path)
    torch.testing.assert_close(load(tmp_path, job=job)(IMAGES), run.model(scaled(IMAGES)))


@pytest.mark.filterwarnings("ignore:The `transform` both")
@pytest.mark.parametrize("step", [lambda x: x.clamp(-1, 2), lambda x: F.interpolate(x[None], 12)[0]])
def test_what_does_not_show_on_the_jobs_samples_still_prepares(step, tmp_path):
    fit(job := job_with(transform=of_input(step, noisy)), steps=1, run_dir=tmp_path)
    seen, predictor, image = [], load(tmp_path, job=job), 50 * IMAGES[0].repeat(1, 2, 2)
    predictor.model = lambda batch: seen.append(batch[0]) or torch.zeros(1, 2)
    predictor(image[None])
    torch.testing.assert_close(seen[0], step(image), atol=0.6, rtol=0)


def test_samples_that_the_transform_loads_are_not_flipped():
    names = [(str(at), label) for at, label in enumerate(LABELS.tolist())]
    run = fit(job_with(data=names, validation=names, transform=of_input(lambda n: IMAGES[int(n)], flipped)), steps=1)
    assert run.validation_losses[1] == pytest.approx(F.cross_entropy(run.model(IMAGES), LABELS).item(), abs=1e-6)


def test_a_classifier_gets_the_size_that_it_was_trained_on(tmp_path):
    run = fit(job := job_with(batch_transform=Augment(crop=8)), steps=1, run_dir=tmp_path)
    torch.testing.assert_close(load(tmp_path, job=job)(IMAGES), run.model(IMAGES[..., 2:10, 2:10]))


def test_noise_that_is_the_task_is_validated_with_and_predicted_without(tmp_path):
    options = {"loss": F.mse_loss, "model": nn.PReLU(init=1)}
    run = fit(
        job := job_with(transform=lambda each: (each[0] + torch.randn(3, 12, 12), each[0]), **options),
        steps=1,
        run_dir=tmp_path,
    )
    assert run.validation_losses[1] > 0.5
    torch.testing.assert_close(load(tmp_path, job=job)(IMAGES), IMAGES)


def test_a_loader_with_a_transform_of_its_own_validates_as_it_is():
    run = fit(job_with(validation=Loader(SAMPLES, 4, transform=of_input(jittered))), steps=1)
    assert run.validation_losses[1] != pytest.approx(F.cross_entropy(run.model(IMAGES), LABELS).item(), abs=1e-4)


def test_whole_samples_of_any_sizes_validate_a_model_of_patches():
    samples = [(torch.rand(3, size, size), torch.zeros(size, size).long()) for size in (5, 6, 7, 8)]
    options = {"model": nn.Conv2d(3, 2, 1), "data": samples, "validation": samples}
    run = fit(job_with(augment=lambda each: (each[0][:, :4, :4], each[1][:4, :4]), **options), steps=1)
    losses = [F.cross_entropy(run.model(input[None]), target[None]).item() for input, target in samples]
    assert run.validation_losses[1] == pytest.approx(np.mean(losses), abs=0.02)
