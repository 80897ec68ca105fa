"""Several processes under `torchrun` against one, whose own tests compare it with plain PyTorch."""

import copy
import functools
import pickle
import subprocess
import sys
from pathlib import Path

import composed
import filelock
import models
import numpy as np
import pytest
import scenarios
import torch
import torch.nn.functional as F

import outsize
from outsize.training.unchanged import unchanged

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By the scenario and the rank. Each launch runs once, whichever of pytest's workers asks first."""
    base = tmp_path_factory.getbasetemp()

    @functools.cache
    def launched(speed):
        folder = (base.parent if base.name.startswith("popen-") else base) / speed
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                folder.mkdir()
                torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
                command = [*torchrun, "--nproc-per-node=3", Path(scenarios.__file__), folder]
                done = subprocess.run(command, capture_output=True, text=True, timeout=900)
                assert done.returncode == 0, done.stderr[-5000:]
        return [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(3)]

    def result(name, rank=0):
        if isinstance(own := launched("slow" if name in scenarios.SLOW else "quick")[rank][name], Exception):
            raise own
        return own

    return result


def marked(cases, *kind):
    return [pytest.param(*case, marks=[pytest.mark.slow] * ((*kind, *case) in scenarios.SLOW)) for case in cases]


def alone(job, steps=4):
    return scenarios.summary(outsize.fit(job, steps=steps))


def runs_whole_batches(result):
    return any("runs the whole batch" in note for note in result["notes"])


def assert_alike(got, expected, tolerance=1e-9):
    np.testing.assert_allclose(got["losses"], expected["losses"], rtol=0, atol=tolerance)
    for own, other in zip(got["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(own, other, rtol=0, atol=tolerance)
    for step, metrics in expected["validations"].items():
        assert got["validations"][step] == pytest.approx(metrics, abs=max(tolerance, 1e-6))


@pytest.mark.parametrize(("job", "way", "count"), marked(scenarios.EQUAL))
def test_every_process_ends_with_one_processs_losses_and_weights(found, job, way, count):
    expected = alone(scenarios.JOBS[job]())
    for rank in range(count):
        is_single = any(word in job for word in ("keras", "Adafactor", "padded scans", "padded Dice"))
        assert_alike(found((job, way, count), rank), expected, 1e-5 if is_single else 1e-9)
    assert runs_whole_batches(found((job, way, count))) == (job in scenarios.IN_ONE_PIECE)


@pytest.mark.parametrize(("form", "seed", "count"), marked(scenarios.COMPOSED, "composed"))
def test_any_composed_loss_gives_one_answer(found, form, seed, count):
    got, names = found(("composed", form, seed, count)), composed.drawn(seed)
    assert_alike(got, alone(composed.job(names, form, seed)))
    if form == "loss":
        assert not runs_whole_batches(got)
        assert all(each.samples <= 16 for each in got["ranks"])
    elif composed.INSEPARABLE.keys() & names:
        assert runs_whole_batches(got)


@pytest.mark.parametrize(("name", "count"), marked(scenarios.LOOPED, "looped"))
def test_any_loss_in_a_loop_of_ones_own(found, name, count):
    assert_alike(got := found(("looped", name, count)), scenarios.composed_in_a_loop([name], 1))
    is_whole = name in composed.INSEPARABLE
    assert (runs_whole_batches(got), got["rows"][:2]) == (is_whole, [9, 9 if is_whole else -(-9 // count)])


def test_a_loop_whose_counts_part_later_is_refused(found):
    assert "means whose counts differ" in found("late surprise", 1)


@pytest.mark.parametrize("form", ["loss", "step"])
def test_random_numbers_do_not_spoil_a_trial(found, form):
    assert sum(each.samples for each in found(("noise", form))["ranks"]) == 29


@pytest.mark.parametrize("kind", scenarios.KERAS_KINDS)
def test_kerass_own_fit_gives_one_processs_weights_and_logs(found, kind):
    got, expected = found(("Keras's fit", kind), 1), scenarios.keras_own_fit(kind, 1)
    for name, values in expected["history"].items():
        assert got["history"][name] == pytest.approx(values, abs=1e-5), name
    for own, other in zip(got["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)
    assert got["samples"] <= 14


def test_micro_batches_are_given_up_for_a_loss_that_compares_samples(found):
    assert_alike(got := found("micro-batches of a contrastive loss"), alone(composed.job(["contrastive"], "loss")))
    assert "not cut into `micro_batches`" in got["notes"][0]


@pytest.mark.parametrize("job", ["cnn", *(pytest.param(job, marks=pytest.mark.slow) for job in ("unet", "language"))])
def test_branches_need_not_be_independent_to_be_right(found, job):
    assert_alike(found(f"{job} in branches"), alone(scenarios.JOBS[job]()))


def test_the_ranks_tell_who_had_which_samples(found):
    ranks = found(("cnn", "processes", 3))["ranks"]
    assert [(each.rank, each.device, each.samples) for each in ranks] == [(0, "cpu", 10), (1, "cpu", 7), (2, "cpu", 6)]
    assert all(each.computing_seconds > 0 < each.waiting_seconds and each.sent_bytes for each in ranks)


def test_what_a_split_model_keeps_between_calls_is_one_processs(found):
    assert_alike(got := found("remembered"), expected := scenarios.remembered())
    np.testing.assert_allclose(got["state"], expected["state"], atol=1e-12)


def test_each_stage_and_each_part_of_a_sample_spills_inside_its_own_share(found):
    expected = scenarios.spilling("processes", 1, "auto")
    for name in ("spilling stages", "spilling parts"):
        assert_alike(got := found(name), expected)
        assert got["report"].spilled_bytes > 0
        for each in got["ranks"]:
            assert each.peak_bytes <= each.limit_bytes, name


@pytest.mark.parametrize("job", ["unet", "volumes", "language", "keras wide"])
def test_nothing_is_gathered_of_a_dealt_u_net_or_transformer(found, job):
    assert found((job, "spatial", 3))["notes"] == []


def test_dealt_parts_draw_other_numbers_and_what_is_gathered_is_named(found):
    kept, notes = found("dropout and a scan")
    assert kept == found("dropout and a scan", 2)[0]
    assert (kept[:200] != kept[200:400] != kept[400:], 250 < sum(kept) < 350) == (True, True)
    assert "`cumsum` cannot be dealt" in notes[0]


@pytest.mark.slow
def test_torchs_own_samples_of_operators_dealt_along_each_dimension(found):
    count, wrong = found("dealt operators")
    assert (count > 150, wrong) == (True, [])


def test_activations_that_a_model_keeps_are_resumed_and_outlive_the_processes(found):
    assert_alike(found("kept and resumed"), alone(scenarios.keeping_alone()))
    assert not [note for note in found("kept and resumed")["notes"] if "cannot hold" in note]
    state, expected = found("kept after predicting", 1)
    assert (type(state), state.equal(expected)) == (torch.Tensor, True)


def test_a_compiled_model_is_dealt(found):
    assert_alike(found("compiled and dealt"), alone(scenarios.one_convolution()))


def test_processes_that_would_deal_different_samples_are_told(found):
    assert "have read different ones" in found("other samples")


def test_predicting_with_each_sample_dealt(found):
    torch.testing.assert_close(*found("predicted in parts", 1), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_four_processes_deal_samples_alone_and_beside_data_parallelism(tmp_path):
    (script := tmp_path / "four.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "import outsize, scenarios, test_one_answer\n"
        "for name in ('volumes', 'unet', 'language', 'metrics', 'keras wide'):\n"
        "    alone = scenarios.fit(scenarios.JOBS[name](), count=1)\n"
        "    for parts in (4, 2):\n"
        "        got = scenarios.summary(outsize.fit(scenarios.JOBS[name](), steps=4, spatial=parts, timeout=60))\n"
        "        alone and test_one_answer.assert_alike(got, alone, 1e-5 if 'keras' in name else 1e-9)\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=4", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]


def test_a_callback_may_run_the_model(found):
    assert_alike(found("sampling callback", 1), alone(models.wide()))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.trunk.weight.data.clamp_(-0.1, 0.1),
        lambda model: setattr(model.trunk.weight, "data", model.trunk.weight.data / 2),
        lambda model: model.trunk.requires_grad_(False),
        lambda model: model.trunk.eval(),
    ],
)
def test_every_kind_of_change_to_the_model_is_seen(change):
    model = models.Wide()
    with outsize.budget(), pytest.raises(ValueError, match="It has changed the model"), unchanged(model, "It"):
        change(model)


@pytest.mark.slow
def test_a_callback_that_would_change_one_replica_ends_the_run():
    with pytest.raises(Exception, match="Changing has changed the model"):
        outsize.fit(models.wide(), steps=2, processes=2, callbacks=[scenarios.Changing(lambda m: m.trunk.eval())])


def test_a_steady_step_gathers_its_numbers_once(found):
    assert [each.count("in a step") for each in found("purposes")] == [1, 1, 1]
    assert found("purposes")[0] == "|in a step|"  # The next one begins an epoch.


def test_a_gradient_that_the_loop_keeps_is_not_overwritten(found):
    assert found("kept gradients") == [1, 2, 3]


def test_a_sharded_weights_state_is_a_third_unless_the_optimizer_needs_it_whole(found):
    assert [found("sharded sizes", rank) for rank in range(3)] == [[5867], [5867], [5866]]
    assert "Only the optimizer's state is sharded" in found(("Adafactor", "weights", 3))["notes"][0]


def test_a_sharded_keras_model_goes_on_with_fewer_processes(found):
    assert_alike(found("Keras sharded"), alone(models.wide_keras_job()), 1e-5)


def test_dropout_does_not_depend_on_the_split(found):
    two, three = found("dropout in stages")
    assert_alike(two, three)
    assert abs(two["losses"] - alone(models.cnn())["losses"]).min() > 1e-3


def test_resuming_changes_no_bit(found):
    assert_alike(found("dropout resumed"), found("dropout unbroken"), 0)


def test_a_checkpoint_of_n_processes_goes_on_with_m(found):
    assert_alike(got := found("from N to M"), expected := alone(scenarios.validated(), 10))
    best = models.LanguageModel().double()
    outsize.load_weights(best, got["folder"] / "best.safetensors")
    step = min(got["validations"], key=lambda step: got["validations"][step]["loss"])
    torch.testing.assert_close(best.state_dict(), outsize.fit(scenarios.validated(), steps=step).model.state_dict())
    assert len(expected["losses"]) == 10


@pytest.mark.slow
def test_so_does_that_of_a_keras_model_which_is_also_saved_whole(found):
    import keras

    assert_alike(got := found("Keras from N to M"), expected := alone(models.keras_job()), 1e-5)
    saved = keras.saving.load_model(got["folder"] / "model.keras")
    for own, other in zip(saved.get_weights(), expected["weights"], strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)
    assert all(np.any(each.numpy()) for each in saved.optimizer.variables if "kernel" in each.name)


def test_micro_batches_say_where_they_change_the_result(found):
    assert "batch norms" in found("micro-batches and norms")["notes"][0]
    assert found(("language", "micro-batches", 3))["notes"] == []


@pytest.mark.parametrize("way", ["processes", "stages"])
def test_a_nan_in_one_processs_samples_stops_all(found, way):
    for rank in range(3):
        assert found(("not finite", way), rank)["reason"] == "non-finite"
    assert "step 2 is nan: the batch has values that are not finite" in found(("not finite", way))["notes"][-1]


@pytest.mark.parametrize("way", ["optimizer", "stages"])
def test_an_overflow_in_one_process_makes_all_skip_the_step(found, way):
    several, one = found(("overflow", way))
    np.testing.assert_equal(several["weights"], one["weights"])


def test_diloco_is_the_papers_algorithm(found):
    job = models.wide()
    torch.manual_seed(job.seed)
    anchor = job.model()
    outer = torch.optim.SGD(anchor.parameters(), 0.7, momentum=0.5, nesterov=True)
    copies = [copy.deepcopy(anchor) for _ in range(3)]
    optimizers, loader = [models.sgd(each.parameters()) for each in copies], outsize.Loader(job.data, 4, shuffle=True)
    for _ in range(2):
        for inputs, targets in loader:
            for model, optimizer, rows in zip(copies, optimizers, torch.arange(4).tensor_split(3), strict=True):
                optimizer.zero_grad()
                F.mse_loss(model(inputs[rows]), targets[rows]).backward()
                optimizer.step()
        for start, *ends in zip(anchor.parameters(), *(each.parameters() for each in copies), strict=True):
            start.grad = (start - sum(ends) / 3).detach()
        outer.step()
        for model in copies:
            model.load_state_dict(anchor.state_dict())
    for own, other in zip(found("islands", 2)["weights"], anchor.parameters(), strict=True):
        np.testing.assert_allclose(own, other.detach(), atol=1e-12)
    resumed = found("islands resumed")["losses"]
    assert (len(resumed), list(resumed[:4])) == (6, list(found("islands")["losses"][:4]))


@pytest.mark.parametrize("batches", scenarios.BATCHES)
def test_a_loop_of_ones_own(found, batches):
    expected = scenarios.own_loop(scenarios.BATCHES[batches])
    assert_alike(found(("own loop", batches), 2), expected)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_predicting_in_stages(found, batch_size):
    torch.testing.assert_close(*found(("predicted", batch_size), 1), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("scenario", "advice"),
    [
        ("small batch", "A batch of 1 cannot keep 3 processes busy"),
        ("L-BFGS", "needs all parameters in one process"),
        ("no such branch", "no module 'tower'. It has 'trunk', 'towers'"),
        ("other models", "and rank 1 another"),
    ],
)
def test_refusals(found, scenario, advice):
    assert advice in found(scenario)
