"""Each metric gives what its library gives on the whole set at once, with the input prepared by hand."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from monai import metrics as monai
from sklearn.metrics import r2_score
from torch import nn
from torchmetrics import classification, segmentation

from outsize import Job, fit
from outsize.training.losses import Outcome
from outsize.training.metrics import MetricTotals, can_be_merged

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:monai", "ignore:__array__ implementation")

RANDOM = torch.Generator().manual_seed(0)
LABELS = torch.randint(3, (7, 12, 12), generator=RANDOM)
ONE_HOT = F.one_hot(LABELS).movedim(-1, 1).float()
LOGITS = 2 * ONE_HOT + torch.randn(7, 3, 12, 12, generator=RANDOM)
DECIDED = F.one_hot(LOGITS.argmax(1)).movedim(-1, 1).float()
OVERLAPPING = (torch.rand(7, 3, 12, 12, generator=RANDOM) < 0.4).float()


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, input):
        return input + 0 * self.unused


def validated(metrics, *columns, batch_size=3, model=Passing, loss=lambda output, *_: output.mean()):
    options = {"loss": loss, "optimizer": lambda parameters: torch.optim.SGD(parameters, 0), "metrics": metrics}
    found = fit(Job(model, columns, validation=columns, batch_size=batch_size, **options), steps=1).metrics
    return {name: value for name, value in found.items() if name != "loss"}


def by_monai(metric, output, target):
    (metric := copy.deepcopy(metric))(output, target)
    return float(found[0] if isinstance(found := metric.aggregate(), list | tuple) else found)


def of_masks():
    return {
        "dice": monai.DiceMetric(include_background=False, get_not_nans=True),
        "iou": monai.MeanIoU(),
        "generalized": monai.GeneralizedDiceScore(),
        "hausdorff": monai.HausdorffDistanceMetric(percentile=95),
        "surface": monai.SurfaceDistanceMetric(),
        "surface dice": monai.SurfaceDiceMetric([1, 1]),
        "f1": monai.ConfusionMatrixMetric(metric_name="f1 score"),
        "beta": monai.FBetaScore(2),
    }


@pytest.mark.parametrize(
    ("output", "target", "decided", "channels"),
    [
        (LOGITS, LABELS, DECIDED, ONE_HOT),
        (LOGITS.softmax(1), LABELS[:, None].float(), DECIDED, ONE_HOT),
        (LOGITS, ONE_HOT, DECIDED, ONE_HOT),
        (LOGITS, OVERLAPPING, (LOGITS > 0).float(), OVERLAPPING),
        (LOGITS.sigmoid(), OVERLAPPING, (LOGITS > 0).float(), OVERLAPPING),
    ],
    ids=["labels", "probabilities", "one-hot", "overlapping", "overlapping probabilities"],
)
def test_monais_metrics_of_masks(output, target, decided, channels):
    truth = {name: by_monai(metric, decided, channels) for name, metric in of_masks().items()}
    assert validated(of_masks(), output, target) == pytest.approx(truth)


def test_a_perfect_model_scores_one():
    metrics = [monai.DiceMetric(), monai.MeanIoU(), segmentation.MeanIoU(), segmentation.DiceScore(1, average="macro")]
    metrics = dict(enumerate(metrics))
    assert set(validated(metrics, 8 * OVERLAPPING[:, :1] - 4, OVERLAPPING[:, 0].long()).values()) == {1}
    assert validated([monai.DiceMetric()], 4 * ONE_HOT + 1, ONE_HOT) == {"DiceMetric": 1}


def test_monais_metrics_of_scores_and_of_values():
    scores, labels = LOGITS[:, :, 0].movedim(1, -1).flatten(0, 1), LABELS[:, 0].flatten()
    rankings = {"auc": monai.ROCAUCMetric(), "precision": monai.AveragePrecisionMetric()}
    truth = {name: by_monai(metric, scores.softmax(1), F.one_hot(labels)) for name, metric in rankings.items()}
    assert validated(rankings, scores, labels) == pytest.approx(truth)
    values = {"mse": monai.MSEMetric(), "psnr": monai.PSNRMetric(1), "ssim": monai.SSIMMetric(2, win_size=5)}
    truth = {name: by_monai(metric, LOGITS, ONE_HOT) for name, metric in values.items()}
    assert validated(values, LOGITS, ONE_HOT) == pytest.approx(truth)


def test_monais_vectors_names_and_ignored_labels():
    metrics = {
        "dice": monai.DiceMetric(reduction="mean_batch", ignore_index=255),
        "rates": monai.ConfusionMatrixMetric(metric_name=["precision", "recall"], ignore_index=255),
    }
    target = LABELS.masked_fill(LOGITS.argmax(1) != LABELS, 255)
    names = ["dice.0", "dice.1", "dice.2", "rates.precision", "rates.recall"]
    assert validated(metrics, LOGITS, target) == dict.fromkeys(names, 1)


def test_a_keras_model_has_its_channels_last(keras):
    def model():
        identity = keras.initializers.Constant(torch.eye(3)[None, None].numpy())
        return keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Conv2D(3, 1, kernel_initializer=identity)])

    metrics = {"dice": monai.DiceMetric(), "iou": classification.MulticlassJaccardIndex(3)}
    truth = {"dice": by_monai(metrics["dice"], DECIDED, ONE_HOT), "iou": float(metrics["iou"](LOGITS, LABELS))}
    assert validated(metrics, LOGITS.movedim(1, -1), LABELS, model=model) == pytest.approx(truth)


def test_logits_between_0_and_1_are_not_taken_for_probabilities():
    logits, labels = torch.tensor([0.2, 0.3, -2, 0.4, 0.1, 3]), torch.tensor([1, 1, 0, 1, 0, 1])
    metrics = {
        "right": classification.BinaryAccuracy(),
        "all": torchmetrics.MetricCollection({"auc": classification.BinaryAUROC()}),
        "monai": monai.ConfusionMatrixMetric(metric_name="accuracy"),
    }
    truth = pytest.approx({"right": 5 / 6, "all.auc": 1, "monai": 5 / 6})
    assert validated(metrics, logits, labels, batch_size=1) == truth
    assert validated(metrics, logits.sigmoid(), labels, batch_size=1) == truth
    found = validated(metrics["right"], logits[:2], torch.ones(2), loss=nn.BCEWithLogitsLoss())
    assert found == {"BinaryAccuracy": 1}


def test_samples_with_several_labels_may_have_one_by_chance():
    logits, labels = torch.tensor([[3.0, 1], [2, 1], [-1, -2]]), torch.tensor([[1.0, 0], [1, 1], [0, 0]])
    metric = monai.ConfusionMatrixMetric(metric_name="accuracy")
    assert validated({"right": metric}, logits, labels, batch_size=1) == pytest.approx({"right": 5 / 6})


def test_the_metrics_of_torchmetrics():
    metrics = {
        "dice": segmentation.DiceScore(3, average="macro"),
        "iou": segmentation.MeanIoU(3, input_format="index"),
        "auc": torchmetrics.AUROC("multiclass", num_classes=3),
    }
    truth = {
        "dice": metrics["dice"].clone()(DECIDED.long(), ONE_HOT.long()),
        "iou": metrics["iou"].clone()(LOGITS.argmax(1), LABELS),
        "auc": metrics["auc"].clone()(LOGITS, LABELS),
    }
    assert validated(metrics, LOGITS, LABELS) == pytest.approx({name: float(each) for name, each in truth.items()})


def test_tallies_of_several_processes_merge_to_that_of_one():
    output = torch.cat([LOGITS[:4].sigmoid(), LOGITS[4:]])  # Only the last process sees that these are logits.

    def tally(rows):
        metrics = {"dice": monai.DiceMetric(), "auc": monai.ROCAUCMetric(), "f1": classification.MultilabelF1Score(3)}
        assert can_be_merged(metrics)
        (own := MetricTotals(metrics, Passing(), None)).add(
            Outcome(None, output=output[rows], target=OVERLAPPING[rows]), 1
        )
        return own

    first, *others = map(tally, [slice(2), slice(2, 4), slice(4, 7)])
    first.absorb([pickle.loads(pickle.dumps(each.state())) for each in others])
    assert first.result() == pytest.approx(tally(slice(7)).result())


@pytest.mark.parametrize(
    ("metric", "output", "target", "cause"),
    [
        (monai.DiceMetric(), LOGITS, ONE_HOT * 0.9, "has 0.9 where 0 or 1"),
        (monai.DiceMetric(), LOGITS, LABELS + 1, "the label 3"),
        (monai.MeanIoU(), LOGITS[:, :1], LABELS, "has 2 where 0 or 1"),
        (monai.DiceMetric(), LOGITS, torch.cat([ONE_HOT[:3], OVERLAPPING[3:]]), "several or none"),
        (monai.DiceMetric(), LOGITS.movedim(1, -1), ONE_HOT.movedim(1, -1), "along its last axis"),
        (monai.compute_dice, LOGITS, ONE_HOT, "a function of MONAI"),
        (monai.FIDMetric(), LOGITS, ONE_HOT, "does not add up"),
    ],
)
def test_what_is_ambiguous_is_refused(metric, output, target, cause):
    with pytest.raises((TypeError, ValueError), match=f"{cause}.*function"):
        validated({"it": metric}, output, target)


def test_a_function_gets_the_weights_and_the_order_that_it_asks_for():
    output, target, weight = torch.arange(6.0), torch.tensor([0.0, 1, 2, 9, 4, 6]), torch.tensor([1.0, 1, 2, 0, 1, 3])

    def error(output, target, weight):
        return ((output - target).abs() * weight).sum() / weight.sum(), weight.sum()

    assert validated([error, F.l1_loss], output, target, weight) == pytest.approx({"error": 3 / 8, "l1_loss": 7 / 6})
    assert validated([r2_score], output, target, batch_size=6) == pytest.approx({"r2_score": r2_score(target, output)})
