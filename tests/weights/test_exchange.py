import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
import zlib
from pathlib import Path
from unittest import mock

import local_s3
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from outsize import Exchange, Job, WeightsError, fit
from outsize.weights.exchange import owners, place

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
FROZEN = Path(__file__).parents[1] / "frozen/exchange-v1"


def filled(value, size=3):
    model = nn.Linear(size, size)
    for parameter in model.parameters():
        parameter.detach().fill_(value)
    return model


def value_of(model):
    return model.weight.detach().unique().item()


@pytest.fixture(params=["folder", "memory", "s3"])
def make(request, tmp_path):
    url, options = {"folder": (tmp_path, {}), "memory": ("memory://", {})}.get(
        request.param
    ) or request.getfixturevalue("s3")
    url = f"{url}/{uuid.uuid4().hex}"
    return lambda **more: Exchange(url, storage_options=options, **more)


def test_latest_best_and_wait(make):
    writer, reader, model = make(keep=2), make(), filled(0)
    assert (reader.latest(model), reader.best(), reader.wait(timeout=0.05)) == (None, None, None)
    scores = [0.1, torch.tensor(0.9), float("nan"), None, np.float32(0.5)]
    published = [
        writer.publish(filled(at), score=s, step=at, settings={"lr": np.float64(at)}) for at, s in enumerate(scores)
    ]
    assert reader.versions() == [published[1], *published[3:]]
    assert (reader.best(model).settings, value_of(model)) == ({"lr": 1.0}, 1)
    assert (reader.latest(model).step, value_of(model)) == (4, 4)
    with pytest.raises(WeightsError, match="pruned"):
        reader.load(published[0], model)
    assert reader.wait(after=published[-1], timeout=0) is None
    (later := threading.Timer(0.1, lambda: writer.publish(filled(7)))).start()
    assert (reader.wait(model, after=published[-1], timeout=60).number, value_of(model)) == (6, 7)
    later.join()


def test_a_version_that_is_being_read_outlasts_pruning(make):
    exchange = make(keep=1)
    first = exchange.publish(filled(1, size=1500))  # More than a block.
    with make().open(first) as folder:
        exchange.publish(filled(2))
        assert (len(exchange.versions()), len(exchange.catalog.place.names("files"))) == (1, 2)
        assert safetensors.torch.load_file(folder / "model.safetensors")["weight"].unique() == 1
    exchange.publish(filled(3))
    assert (len(exchange.catalog.place.names("files")), exchange.catalog.place.names("holds")) == (1, [])


def test_writers_at_the_same_moment_lose_nothing(make):
    threads = [
        threading.Thread(target=make(keep=None).publish, args=[filled(at)], kwargs={"step": at}) for at in range(6)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    exchange, model, found = make(), filled(0), {}
    for version in exchange.versions():
        exchange.load(version, model)
        found[version.step] = value_of(model)
    assert found == {at: at for at in range(6)}


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.none() | st.integers(0, 5)), min_size=1, max_size=10),
    st.integers(1, 3),
)
def test_each_name_keeps_its_newest_and_its_best(publications, keep):
    exchange, model = Exchange(f"memory://{uuid.uuid4().hex}", keep=keep), filled(0)
    for step, (name, score) in enumerate(publications):
        exchange.publish(model, name=name, score=score, higher_is_better=False, step=step)
    for name in "ab":
        own = [(step, score) for step, (each, score) in enumerate(publications) if each == name]
        best = sorted((each for each in own if each[1] is not None), key=lambda each: (each[1], -each[0]))[:1]
        assert [(each.step, each.score) for each in exchange.versions(name=name)] == sorted({*own[-keep:], *best})


@pytest.mark.slow
def test_kills_at_random_tear_and_lose_nothing(tmp_path):
    code = """
import exchanging, json, pathlib
print(json.dumps(exchanging.run("x", {"keep": 1}, pathlib.Path("log"), each=3, exchanges=60, kills_a_second=20)))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(local_s3.__file__).parent)}
    counts = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment))
    assert counts.keys() == {"published", "read", "kills"}


def test_what_another_machine_holds_is_freed_after_its_lease(tmp_path):
    exchange = Exchange(tmp_path, keep=1)
    first = exchange.publish(filled(1))
    (hold := tmp_path / "holds" / f"{first.token}.{'a' * 16}-1.00.100").touch()
    for age, is_kept in [(90, True), (110, False)]:
        os.utime(hold, (time.time() - age,) * 2)
        exchange.publish(filled(2))
        assert (tmp_path / "files" / first.token).exists() == hold.exists() == is_kept


def test_a_writer_that_slept_through_its_lease_writes_again(tmp_path, monkeypatch):
    exchange, tokens, clock = Exchange(tmp_path), [], time.time

    def write(folder):
        tokens.append(folder.name)
        monkeypatch.setattr(time, "time", lambda: clock() + 1000)

    version = exchange.catalog.add(Exchange(tmp_path / "other").publish(filled(1)), write, None)
    assert (len(tokens), os.listdir(tmp_path / "files")) == (2, [version.token])  # noqa: PTH208


@pytest.mark.parametrize("damage", ["flip", "delete", "manifest"])
def test_a_damaged_version_is_passed_over(tmp_path, damage):
    exchange, model = Exchange(tmp_path), filled(0)
    exchange.publish(filled(1))
    newest = exchange.publish(filled(2))
    if damage == "manifest":
        (file := tmp_path / f"versions/{newest.id}.json").write_text(file.read_text().replace('"step": 0', '"step": 1'))
        assert Exchange(tmp_path).latest(model).number == 1
    else:
        file = tmp_path / f"files/{newest.token}/model.safetensors"
        file.unlink() if damage == "delete" else file.write_bytes(file.read_bytes()[:-1] + b"\0")
        with pytest.warns(UserWarning, match="Version 2 .* is damaged"):
            assert exchange.latest(model).number == 1
    assert value_of(model) == 1


def test_one_who_may_not_write_still_reads(tmp_path):
    Exchange(tmp_path).publish(filled(1))
    (tmp_path / "holds").rmdir()
    (tmp_path / "holds").touch()
    assert (Exchange(tmp_path).latest(model := filled(0)).number, value_of(model)) == (1, 1)


def test_the_optimizer_goes_with_the_weights(tmp_path):
    def learner():
        return (model := nn.Linear(3, 3)), torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()

    exchange, first, second = Exchange(tmp_path), learner(), learner()
    step(*first)
    exchange.publish(*first)
    exchange.latest(*second)
    step(*first), step(*second)
    assert torch.equal(first[0].weight, second[0].weight)
    with pytest.raises(WeightsError, match="another kind of optimizer"):
        exchange.latest(model := filled(5), torch.optim.SGD(model.parameters()))
    assert value_of(model) == 5


def test_keras_models_and_optimizers(keras, tmp_path):
    def build():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    first, second, data = build(), build(), (np.ones((4, 3)), np.ones(4))
    first.train_on_batch(*data)
    Exchange(tmp_path).publish(first, first.optimizer)
    Exchange(tmp_path).latest(second, second.optimizer)
    first.train_on_batch(*data), second.train_on_batch(*data)
    np.testing.assert_equal(first.get_weights(), second.get_weights())


def test_fit_publishes_after_validations_when_due_and_at_the_end(tmp_path):
    data = (torch.randn(40, 3), torch.randn(40, 3))
    job = Job(lambda: nn.Linear(3, 3), data, batch_size=4, validation=0.5, loss=F.mse_loss, optimizer=torch.optim.Adam)
    exchange, model = Exchange(tmp_path / "exchange", keep=None), nn.Linear(3, 3)
    run = fit(job, steps=12, publish_to=exchange, publish_every=4, run_dir=tmp_path / "run", save_every=7)
    scores = {each.step: each.score for each in exchange.versions(name=str(tmp_path / "run"))}
    assert scores == {4: None, 8: None} | run.validation_losses
    assert exchange.best().step == run.best_step
    exchange.latest(model, optimizer := torch.optim.Adam(model.parameters()))
    assert (torch.equal(model.weight, run.model.weight), optimizer.state[model.weight]["step"]) == (True, 12)
    assert sorted(each.name[-2:] for each in (tmp_path / "run/checkpoints").iterdir()) == ["07", "12"]
    np.testing.assert_array_equal(run.losses, fit(job, steps=12).losses)


def test_fit_outlasts_an_exchange_that_fails_but_does_not_start_with_one(tmp_path):
    def step(model, batch):
        (tmp_path / "files").touch()
        return model(batch).sum()

    job = Job(nn.Linear(3, 3), torch.ones(4, 3), step=step, optimizer=torch.optim.Adam)
    run = fit(job, steps=2, publish_to=tmp_path)
    assert (run.step, run.notes[0].startswith("Step 2 could not be published. Cannot write")) == (2, True)
    with pytest.raises(OSError, match="Cannot write the exchange"):
        fit(job, steps=2, publish_to=tmp_path / "files")


def test_mistakes(tmp_path):
    exchange = Exchange(tmp_path)
    for call, error, message in [
        (lambda: Exchange(tmp_path, keep=0), ValueError, "`keep`"),
        (lambda: Exchange("nowhere://user:secret@x"), ValueError, "^nowhere://x is not a URL"),
        (lambda: exchange.publish(filled(0).state_dict()), TypeError, "takes a model"),
        (lambda: exchange.publish(filled(0), settings={"a": print}), TypeError, "`settings`"),
        (lambda: exchange.publish(filled(0), score="high"), TypeError, "`score`"),
        (lambda: exchange.wait(after=3), TypeError, "`after`"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert exchange.versions() == []
    exchange.publish(filled(0), score=1), exchange.publish(filled(0), score=1, higher_is_better=False)
    with pytest.raises(ValueError, match="higher is better for some"):
        exchange.best()
    with pytest.raises(WeightsError, match=r"'weight' is \[3, 3\] in the file"):
        exchange.latest(nn.Linear(2, 2))


def test_a_wrong_key_names_the_store(s3):
    with pytest.raises(OSError, match=r"Cannot read the exchange s3://weights/x: .*storage_options"):
        Exchange("s3://weights/x", storage_options=s3[1] | {"secret": "wrong"}).latest()


def test_the_staging_folder_of_a_dead_process_is_removed():
    with owners.own_folder() as own, subprocess.Popen(["true"]) as process:
        process.wait()
        (left := own.with_name(own.name.replace(f"-{os.getpid()}-", f"-{process.pid}-"))).mkdir()
        with place.place_at("memory://x", {}).fetched("files", []):
            assert (own.exists(), left.exists()) == (True, False)


def test_version_1_opens_and_a_later_one_is_refused(tmp_path):
    exchange, model = Exchange(shutil.copytree(FROZEN, tmp_path / "copy")), filled(0)
    version = exchange.best(model, optimizer := torch.optim.SGD(model.parameters()), name="frozen")
    assert (version.score, version.settings, value_of(model), optimizer.param_groups[0]["lr"]) == (
        0.5,
        {"a": 1},
        2,
        0.25,
    )
    content = json.loads((path := tmp_path / f"copy/versions/{version.id}.json").read_text()) | {"outsize.exchange": 2}
    del content["crc32"]
    path.write_text(json.dumps(content | {"crc32": f"{zlib.crc32(json.dumps(content).encode()):08x}"}))
    with pytest.raises(OSError, match="Upgrade outsize"):
        Exchange(tmp_path / "copy").latest()


def test_a_missing_library_names_its_extra():
    with mock.patch("fsspec.url_to_fs", side_effect=ImportError), pytest.raises(ImportError, match=r"outsize\[s3\]"):
        Exchange("s3://bucket/unet")
