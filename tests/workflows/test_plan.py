"""A plan against what really happens. Its times are judged in the benchmarks."""

import copy
import json

import fresh_process
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outsize
from outsize.memory.offload.pager import SLACK_BETWEEN_RUNS

MIB = 2**20

# No convolution, since what oneDNN takes for one depends on the processor, and the plan has only a bound on it.
JOB = """
        def model():
            return nn.Sequential(nn.Linear(640, 1280), nn.ReLU(), nn.Linear(1280, 640))
        data = [(torch.randn(16, 640, 640), torch.randn(16, 640, 640))] * 2
        job = outsize.Job(model, data, loss=LOSS, optimizer=torch.optim.Adam, batch_size=2)
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        base = start_measuring()
"""


def job_of(model, data, **options):
    return outsize.Job(model, data, **{"loss": F.mse_loss, "optimizer": torch.optim.Adam} | options)


def run_job(code, folder, loss="F.mse_loss"):
    return fresh_process.run(JOB.replace("LOSS", loss) + code, folder)


@pytest.mark.slow
def test_the_plain_peak_is_right_and_planning_does_not_take_it(tmp_path):
    found = run_job(
        """
        outsize.plan(outsize.Job(nn.Linear(1, 1), [(torch.ones(1),) * 2], loss=F.mse_loss, optimizer=torch.optim.Adam))
        base = start_measuring()  # Planning has imported its code, of which a build for CUDA has more.
        plan = outsize.plan(job, memory=base + 150 * MIB)
        answer(predicted=plan.plain_bytes, peak=status("VmHWM") - base, disk=plan.disk_bytes, fits=plan.fits)
        """,
        tmp_path,
    )
    plain = """
        network, (x, y) = model(), torch.utils.data.default_collate(data)
        F.mse_loss(network(x), y).backward()
        answer(peak=status("VmHWM"))
        """
    assert found["predicted"] == pytest.approx(run_job(plain, tmp_path)["peak"], rel=0.1)
    assert found["peak"] <= 150 * MIB
    assert found["fits"]
    assert 100 * MIB < found["disk"] < 600 * MIB


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss",
        "lambda a, b: (a - b).flatten(1)[:, ::2].sort().values.mean()",
    ],
)
@pytest.mark.slow
def test_the_least_limit_holds_and_much_less_does_not(loss, tmp_path):
    found = run_job("""        answer(room=outsize.plan(job).least_bytes - base)""", tmp_path, loss)
    attempt = """
        try:
            answer(report=str(outsize.fit(job, memory=base + int({}), steps=1).report))
        except outsize.BudgetError:
            answer(report=None)
        """
    assert "over by" not in run_job(attempt.format(found["room"]), tmp_path, loss)["report"]
    too_low = run_job(attempt.format(0.7 * (found["room"] - SLACK_BETWEEN_RUNS)), tmp_path, loss)["report"]
    assert too_low is None or "over by" in too_low  # A budget takes a process that is past it, if its data can spill.


U_NET = """
        from monai.networks.nets import UNet
        data = [(torch.randn(1, 48, 48, 48), torch.randint(2, (48, 48, 48)))]
        model = lambda: UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1)
        job = outsize.Job(model, data, loss=F.cross_entropy, optimizer=torch.optim.AdamW)
"""


@pytest.mark.slow
def test_a_u_net_runs_in_the_least_limit_there_and_then(tmp_path):
    code = """
        report = outsize.fit(job, memory=outsize.plan(job).least_bytes, steps=2).report
        answer(peak=report.peak_bytes, limit=report.limit_bytes, tiled=report.tiled_ops)
        """
    found = fresh_process.run(U_NET + code, tmp_path)
    assert found["tiled"]
    assert found["peak"] <= found["limit"]


def test_the_limit_that_fit_advises_is_for_the_whole_step():
    """The last layer needs eight times what the first one to fail does."""
    job = job_of(
        lambda: nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 1), nn.Linear(1, 16384)),
        [torch.ones(4096, 8)],
        step=lambda model, x: model(x).exp().mean(),
        loss=None,
    )
    with pytest.raises(outsize.BudgetError, match="2048") as refused:
        outsize.fit(job, memory=outsize.budget("+40MiB", exact=True), steps=1)
    assert f'"{refused.value.needed_bytes // MIB}MiB"' in str(refused.value)
    assert outsize.fit(job, memory=outsize.budget(refused.value.needed_bytes, exact=True), steps=1).step == 1


def test_what_the_memory_is_for():
    plan = outsize.plan(job_of(lambda: nn.Linear(4096, 2048, bias=False), [(torch.ones(4096), torch.ones(2048))]))
    assert plan.plain_parts["weights"] == 32 * MIB
    assert plan.plain_parts["gradients"] == 32 * MIB
    assert plan.plain_parts["optimizer"] // MIB == 128  # Two moments, and two temporaries of Adam's.
    assert sum(plan.plain_parts.values()) == plan.plain_bytes
    assert plan.real_step_reason is None


def test_a_model_far_larger_than_the_machine_is_planned_and_does_not_fit_on_the_disk():
    def model():
        return nn.Sequential(*(nn.Linear(2**17, 2**17) for _ in range(40)))

    plan = outsize.plan(job_of(model, [(torch.ones(2**17), torch.ones(2**17))]), memory="+200MiB")
    assert plan.plain_parts["weights"] > 2500 * 2**30
    assert (plan.fits, plan.largest_batch) == (False, 0)
    assert "Choose another spill folder" in str(plan)


def test_it_plans_for_the_largest_sample():
    data = [(torch.ones(rows, 64), torch.ones(rows, 64)) for rows in [10] * 20 + [50_000] + [10] * 20]
    assert "[1, 50000, 64]" in outsize.plan(job_of(lambda: nn.LayerNorm(64), data)).largest_operation


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.experts = nn.BatchNorm1d(8), nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x):
        return self.experts[int(x.sum() > 0)](self.norm(x))


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("build", [Routed, lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())])
def test_the_model_and_the_random_state_are_left_as_they_were(build, as_function):
    model = build().eval()
    job = job_of(
        (lambda: nn.Sequential(model)) if as_function else model, [(torch.randn(8), torch.randn(8))] * 4, batch_size=4
    )
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = outsize.plan(job)
    assert bool(plan.real_step_reason) >= (build is Routed)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("build", [Routed, lambda: nn.Linear(8, 8)])
def test_a_loss_keeps_nothing_of_the_plans_step(build):
    def loss(output, target):
        queue.append(output.detach())
        total.add_(1)
        return F.mse_loss(output, target)

    queue, total = [], torch.zeros(())
    outsize.plan(job_of(build, [(torch.randn(8), torch.randn(8))] * 4, batch_size=4, loss=loss))
    assert (queue, total) == ([], 0)


def test_the_largest_batch_grows_with_the_limit():
    job = job_of(lambda: nn.Linear(512, 512), [(torch.ones(512, 512), torch.ones(512, 512))] * 8, batch_size=8)
    small, large = (outsize.plan(job, memory=f"+{room}MiB") for room in (300, 600))
    assert 0 < small.largest_unspilled_batch < small.largest_batch
    assert large.largest_unspilled_batch == pytest.approx(2 * small.largest_unspilled_batch, rel=0.25)


def test_a_limit_that_is_too_low_gets_a_plan_that_says_what_would_do():
    plan = outsize.plan(job_of(lambda: nn.Linear(8, 8), [(torch.ones(8), torch.ones(8))]), memory="50MiB")
    assert not plan.fits
    assert f'Raise the limit to "{plan.least_bytes // MIB}MiB"' in str(plan)


def test_the_jobs_own_mistake_comes_through():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        outsize.plan(job_of(lambda: nn.Linear(8, 8), [(torch.ones(9), torch.ones(8))]))


def test_a_report_says_where_the_time_went_and_writes_a_trace(tmp_path):
    with outsize.budget("+100MiB") as budget:
        kept = [torch.ones(4 * MIB) for _ in range(12)]
        assert sum(tensor.roll(1).mean() for tensor in kept) == 12
    report = budget.report()
    assert min(report.seconds[name] for name in ("computing", "writing", "reading")) > 0
    report.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"roll (tiled)", "writing", "reading", "memory"} <= {event["name"] for event in events}
    waited = sum(event["dur"] for event in events if event["name"] == "writing") / 1e6
    assert waited == pytest.approx(report.seconds["writing"], abs=1e-3)


def test_a_card_that_is_not_here_is_modelled():
    def model():
        return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(2048, 2048), nn.Tanh())))

    sample = torch.zeros(16384, 2048)
    job = outsize.Job(model, [(sample, sample)], loss=nn.MSELoss(), optimizer=torch.optim.SGD)
    roomy, tight = (outsize.plan(job, memory=limit, device="rtx 3060") for limit in ("auto", "900MiB"))
    arithmetic = 23 * 2 * 16384 * 2048**2 / 12.7e12
    assert arithmetic < roomy.seconds_per_step < 1.8 * arithmetic
    assert (roomy.disk_bytes, tight.fits, tight.seconds_per_step > roomy.seconds_per_step) == (0, True, True)
    assert outsize.plan(job, device="H100").seconds_per_step < roomy.seconds_per_step / 4
    assert ", modelled" in str(tight)
    assert outsize.plan(job, memory="1TiB", device="T4").limit_bytes < 15 * 2**30
    with pytest.raises(ValueError, match="models these cards: RTX3060"):
        outsize.plan(job, device="GTX1")
