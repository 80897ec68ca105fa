"""On real Spark. `test_machines.py` has a cluster that loses a worker."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import composed
import models
import numpy as np
import pytest
import scenarios
import torch
import torch.nn.functional as F
from test_docs import ROOT, blocks
from test_one_answer import assert_alike
from torch import nn

import outsize
from outsize.spark import executors

pytestmark = [
    pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java: apt install default-jre-headless"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def spark():
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
        builder.config("spark.sql.shuffle.partitions", "3").config(
            "spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1"
        )
        with builder.getOrCreate() as session:
            yield session


def lopsided(spark, columns):
    """In four partitions, two of them empty, and not in the order of `id`."""
    rows = [(at, *row) for at, row in enumerate(zip(*columns.values(), strict=True))]
    frame = spark.createDataFrame(rows, ["id", *columns])
    return frame.repartition(4, frame.id < 3).sortWithinPartitions(-frame.id)


def as_double(sample):
    """A table's numbers are read as float32."""
    return {
        role: each.double() if (each := torch.as_tensor(value)).is_floating_point() else each
        for role, value in sample.items()
    }


def never(*args, **kwargs):
    raise AssertionError("The rows came to the driver.")


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(models.cnn, loss=F.cross_entropy, validation=0.25),
        *(pytest.param(each, marks=pytest.mark.slow) for each in (models.unet, models.language)),
    ],
)
def test_a_dataframe_gives_one_processs_losses_and_weights(spark, monkeypatch, make):
    columns = [each.float() if each.is_floating_point() else each for each in make().data]
    roles = ["input", "target", "weight"][: len(columns)]
    frame = lopsided(spark, {role: each.tolist() for role, each in zip(roles, columns, strict=True)})
    for name in ("collect", "toPandas", "toLocalIterator"):
        monkeypatch.setattr(type(frame), name, never)
    options = {"transform": as_double}
    run = outsize.spark.fit(
        make(data=None, **options), frame, **dict(zip(roles, roles, strict=True)), order_by="id", steps=4
    )
    expected = outsize.fit(make(data=dict(zip(roles, columns, strict=True)), **options), steps=4)
    assert len(run.ranks) == 2
    assert_alike(scenarios.summary(run), scenarios.summary(expected))


@pytest.mark.parametrize("form", ["loss", "step"])
def test_a_loss_that_compares_samples_gives_one_processs_answer(spark, form):
    def loss(output, target):
        return sum(
            composed.TERMS[name](output, target, F.one_hot(target, 3).double())
            for name in ("contrastive", "neighbours")
        )

    inputs, labels, _ = composed.data()
    code = {"loss": loss} if form == "loss" else {"step": lambda model, b: loss(model(b["input"]), b["target"])}
    options = {"optimizer": models.sgd, "batch_size": 7, "transform": as_double, "validation": 0.4, **code}
    frame = lopsided(spark, {"x": inputs.float().tolist(), "y": labels.tolist()})
    job = outsize.Job(composed.model, None, **options)
    run = outsize.spark.fit(job, frame, input="x", target="y", order_by="id", steps=4)
    expected = outsize.fit(outsize.Job(composed.model, {"input": inputs.float(), "target": labels}, **options), steps=4)
    assert_alike(scenarios.summary(run), scenarios.summary(expected))


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 3)

    def forward(self, sequences):
        return self.head(torch.stack([each.sum(0, keepdim=True) for each in sequences]).float())


def test_each_row_is_seen_once_an_epoch_and_predicted(spark, tmp_path):
    """The arrays vary in length, the classes are names, and one worker has nothing to validate on."""
    frame = lopsided(spark, {"values": [[n] * (n % 3 + 1) for n in range(11)], "kind.name": list("abcaaaaaaaa")})

    def note(is_training):
        with (tmp_path / f"{is_training}-{os.getpid()}").open("a") as file:
            print(*last, file=file)

    def step(model, batch):
        last[:] = [int(each[0]) for each in batch["input"]]
        if not model.training:
            note(False)
        return F.cross_entropy(model(batch["input"]), batch["target"])

    def optimizer(parameters):
        (made := models.sgd(parameters)).register_step_post_hook(lambda *_: note(True))
        return made

    last = []
    options = {"optimizer": optimizer, "batch_size": 11, "collate_fn": outsize.data.unstacked}
    job = outsize.Job(Summing, None, step=step, validation=frame.where("id = 2"), **options)
    run = outsize.spark.fit(job, frame, input="values", target="kind.name", epochs=2, run_dir=tmp_path / "run")
    seen = {
        mode: sorted(int(n) for file in tmp_path.glob(f"{mode}-*") for n in file.read_text().split())
        for mode in (True, False)
    }
    assert seen == {True: sorted([*range(11)] * 2), False: [2, 2]}
    expected = run.model([torch.tensor([n] * (n % 3 + 1)) for n in range(11)]).detach()
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(expected[2], torch.tensor(2)).item(), rel=1e-5)
    scored = outsize.spark.predict(run.model, frame, input="values", batch_size=3, collate_fn=outsize.data.unstacked)
    assert scored.columns == [*frame.columns, "prediction"]
    np.testing.assert_allclose([row.prediction for row in sorted(scored.collect())], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_class_that_only_the_validation_has_is_named(spark):
    frame = lopsided(spark, {"x": [1.0, 2.0, 3.0, 4.0], "kind": ["a", "b", "a", "odd"]})
    options = {"loss": F.cross_entropy, "optimizer": models.sgd, "batch_size": 2}
    job = outsize.Job(nn.Linear(1, 2), None, validation=frame, **options)
    with pytest.raises(outsize.RankError, match="lacks: 'odd'"):
        outsize.spark.fit(job, frame.where("id < 3"), input="x", target="kind", steps=1)


def test_a_job_with_its_own_data_and_a_keras_model_of_its_own_layers(spark):
    import keras

    class Doubling(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def job():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((6, 3)), Doubling(), models.keras_model()])
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
        return models.keras_job(model=model)

    run = outsize.spark.fit(own := job(), steps=3)
    assert run.model is own.model
    assert_alike(scenarios.summary(run), scenarios.summary(outsize.fit(job(), steps=3)), 1e-5)


@pytest.mark.slow
def test_a_plan_counts_all_rows_and_tells_that_a_tiny_model_should_stay_on_one_machine(spark):
    frame = spark.range(5000).selectExpr("array(sin(id), cos(id)) AS features", "int(sin(id) > 0) AS label")
    job = outsize.Job(lambda: nn.Linear(2, 2), None, loss=F.cross_entropy, optimizer=torch.optim.SGD, batch_size=8)
    plan = outsize.spark.plan(job, frame, input="features", target="label", network="1Gbit")
    assert (plan.samples, plan.scaling.best_workers) == (5000, 1)


def test_the_docs_example(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks((ROOT / "docs/spark.md").read_text(), "python")), names := {"__name__": "__main__"})
    assert names["run"].step == 18


@pytest.mark.slow
def test_a_run_goes_on_with_other_workers_and_not_with_other_rows(spark, tmp_path):
    def fit(steps, workers, last=1.0, loss=F.mse_loss):
        frame = lopsided(spark, {"x": [[n / 9] for n in range(9)], "y": [[0.0]] * 8 + [[last]]})
        job = outsize.Job(lambda: nn.Linear(1, 1), None, loss=loss, optimizer=torch.optim.Adam, batch_size=4)
        return outsize.spark.fit(job, frame, input="x", target="y", steps=steps, workers=workers, run_dir=tmp_path)

    fit(1, 2)
    assert fit(2, 1).step == 2
    for change, message in [({"last": 2.0}, "the data differs"), ({"loss": F.l1_loss}, "the loss differs")]:
        with pytest.raises(outsize.RankError, match=message):
            fit(2, 2, **change)


@pytest.mark.slow
def test_mistakes(spark, tmp_path):
    frame, job = lopsided(spark, {"x": [1.0] * 8, "y": [0] * 8}), models.cnn(data=None)
    with pytest.raises(outsize.data.DataError, match=r"no column 'z'\. It has 'id', 'x', 'y'"):
        outsize.spark.fit(job, frame, input="x", target="z", steps=1)
    with pytest.raises(ValueError, match=r"local\[2\] runs 2 tasks"):
        outsize.spark.fit(job, frame, input="x", target="y", steps=1, workers=3)
    with pytest.raises(TypeError, match=r"outsize\.spark\.fit"):
        models.cnn(data=frame)
    with pytest.raises(outsize.RankError, match=r"(?s)^Rank \d has failed:.*Error: [^\n]*$"):
        outsize.spark.fit(job, frame, input="x", target="y", steps=1, run_dir=tmp_path)


def test_sparks_limit_on_address_space_is_lifted_or_explained():
    """As Spark's worker does it: the limit first, and then the task."""
    program = (
        "import pickle, sys; import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)); "
        "print(*pickle.load(sys.stdin.buffer)(iter([2])))"
    )
    task = cloudpickle.dumps(executors.without_address_limit(scenarios.sum_of_ones, 3))
    variables = os.environ | {"PYSPARK_EXECUTOR_MEMORY_MB": "1024", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], input=task, env=variables, capture_output=True)
    may_raise_limits = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16) >> 24 & 1
    assert done.stdout == b"6.0\n" if may_raise_limits else b"1024 MiB of address space" in done.stderr, done.stderr


def test_dynamic_allocation_is_refused_before_any_work(spark, monkeypatch):
    settings = spark.sparkContext.getConf().set("spark.dynamicAllocation.enabled", "true")
    monkeypatch.setattr(spark.sparkContext, "getConf", lambda: settings)
    monkeypatch.setattr(spark.sparkContext, "master", "yarn")
    with pytest.raises(ValueError, match="enabled=false"):
        outsize.spark.fit(models.cnn(), steps=1)
