"""The limit holds, by the kernel's count, in a fresh process."""

import platform

import fresh_process
import pytest

MIB = 2**20

WORKLOADS = {
    "a volume whose one activation exceeds the room": """
        from monai.networks.nets import BasicUNet
        x, y = torch.randn(1, 1, 131, 144, 137), torch.randint(3, (1, 131, 144, 137))
        model = BasicUNet(3, 1, 3, features=(12, 4, 4, 4, 4, 4))
        def loss(): return F.cross_entropy(model(x), y)
    """,
    "one huge 2D image": """
        x = torch.randn(1, 1, 2500, 3100)
        model = nn.Sequential(
            nn.Conv2d(1, 6, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 6), nn.SiLU(),
            nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(6, 1, 1))
        def loss(): return F.mse_loss(model(x), x)
    """,
    "a deep model, exactly": """
        x = torch.randn(4096, 256)
        model = nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(256, 256), nn.GELU())))
        def loss(): return model(x).square().mean()
    """,
}


@pytest.mark.parametrize(
    "workload", [pytest.param(w, marks=[pytest.mark.slow] * ("volume" in w or "2D" in w)) for w in WORKLOADS]
)
def test_a_step_stays_inside_and_equals_plain(workload, tmp_path):
    exact = "exactly" in workload
    found = fresh_process.run(
        WORKLOADS[workload]
        + f"""
        def gradient(): return torch.cat([g.flatten() for g in torch.autograd.grad(loss(), list(model.parameters()))])
        base = start_measuring()
        with outsize.budget(base + 112 * MIB, exact={exact}) as budget:
            ours = gradient()
        peak, report = status("VmHWM"), budget.report()
        plain = gradient()
        answer(peak=peak - base, plain_peak=status("VmHWM") - base, reported=report.peak_bytes - base,
               tiled=report.tiled_ops, error=float((ours - plain).norm() / plain.norm()))
        """,
        tmp_path,
    )
    assert found["peak"] <= 112 * MIB < found["plain_peak"] / 4
    assert abs(found["reported"] - found["peak"]) <= 2 * MIB
    assert (found["tiled"] == 0) == exact
    assert found["error"] <= (0 if exact else 5e-3)


@pytest.mark.parametrize(
    ("operation", "exact", "advice"),
    [("x.resize_(8_000_000, 2, 2)", False, "cannot be tiled"), ("x + 1", True, "exact=False")],
)
def test_what_cannot_fit_is_refused_beforehand_and_fits_at_the_limit_named(operation, exact, advice, tmp_path):
    code = f"""
        base = start_measuring()
        try:
            with outsize.budget(LIMIT, exact={exact}):
                x = torch.full([4_000_000, 2, 2], 0.1)
                y = {operation}
            answer(ran=True)
        except outsize.BudgetError as error:
            answer(ran=False, message=str(error), needed=error.needed_bytes, peak=status("VmHWM") - base)
        """
    refused = fresh_process.run(code.replace("LIMIT", "base + 120 * MIB"), tmp_path)
    assert not refused["ran"]
    assert refused["peak"] <= 120 * MIB
    for part in ("aten.", "script.py", "y = ", advice):
        assert part in refused["message"]
    assert fresh_process.run(code.replace("LIMIT", str(refused["needed"])), tmp_path)["ran"]


@pytest.mark.slow
def test_the_limit_named_has_room_for_the_backward_pass(tmp_path):
    code = """
        try:
            with outsize.budget(LIMIT, exact=True):
                F.logsigmoid(torch.zeros(12 * MIB, requires_grad=True)).square().sum().backward()
            answer(needed=None)
        except outsize.BudgetError as error:
            answer(needed=error.needed_bytes)
        """
    needed = fresh_process.run(code.replace("LIMIT", '"+100MiB"'), tmp_path)["needed"]
    assert fresh_process.run(code.replace("LIMIT", str(int(needed))), tmp_path)["needed"] is None


def test_pythons_memory_is_made_up_for_and_an_overshoot_is_reported(tmp_path):
    found = fresh_process.run(
        """
        base = start_measuring()
        with outsize.budget(base + 150 * MIB) as budget:
            held = [torch.ones(2 * MIB) for _ in range(14)]
            text = b"x" * 100 * MIB
            torch.ones(1) + 1
            after = status("VmRSS") - base
        answer(after=after, report=str(budget.report()))
        """,
        tmp_path,
    )
    assert found["after"] <= 150 * MIB
    assert "over by" in found["report"]


@pytest.mark.slow
def test_many_steps_leave_memory_files_mappings_and_the_disk_flat(tmp_path):
    found = fresh_process.run(
        """
        def nameless_bytes(path):
            try:
                return (found := os.stat(path)).st_size * (not found.st_nlink)
            except FileNotFoundError:
                return 0

        model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh())))
        optimizer, states = torch.optim.AdamW(model.parameters()), []
        base = start_measuring()
        budget = outsize.budget(base + 56 * MIB)
        with budget:
            for step in range(200):
                model(torch.randn(12_000 + 500 * (step % 5), 64)).sum().backward()
                optimizer.step()
                files = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
                disk = sum(map(nameless_bytes, files))
                states.append([len(files), len(open("/proc/self/maps").readlines()), disk])
        early, late = np.min(states[45:55], 0).tolist(), np.min(states[-10:], 0).tolist()  # The monitor opens files.
        answer(early=early, late=late, peak=status("VmHWM") - base, spilled=budget.report().spilled_bytes)
        """,
        tmp_path,
    )
    assert found["spilled"] > 1000 * MIB
    assert found["peak"] <= 56 * MIB
    assert found["late"][0] == found["early"][0], found
    assert found["late"][1] <= 1.25 * found["early"][1], found
    # Timings decide what is written and what is dropped, so the file may grow late, by a step's tensors at most.
    assert found["late"][2] <= found["early"][2] + 64 * MIB, found


def test_the_gradients_of_a_wide_3d_kernel_stay_inside_a_room_that_is_full(tmp_path):
    code = """
        layer, x = nn.Conv3d(16, 16, 7, padding=3), torch.randn(1, 16, 24, 56, 56, requires_grad=True)
        base = start_measuring()
        with outsize.budget(base + 160 * MIB, exact=True):
            loss = layer(x).square().sum()
            held = [torch.ones(MIB // 2) for _ in range(90)]
            loss.backward()
        answer(peak=status("VmHWM") - base)
        """
    assert fresh_process.run(code, tmp_path)["peak"] <= 160 * MIB


def test_entering_again_and_inside_another_budget(tmp_path):
    found = fresh_process.run(
        """
        base = start_measuring()
        outer, inner, kept = outsize.budget(base + 100 * MIB), outsize.budget("+8GiB"), []
        for round_ in range(3):
            with outer, inner, outer:
                kept.append(torch.full([30 * MIB], float(round_)))
        with outer:
            sums = [float(tensor.mean()) for tensor in kept]
        answer(sums=sums, peak=status("VmHWM") - base, tiled=[b.report().tiled_ops for b in (outer, inner)])
        """,
        tmp_path,
    )
    assert found["peak"] <= 100 * MIB
    assert found["sums"] == [0, 1, 2]
    assert found["tiled"] == [6, 3]


@pytest.mark.parametrize(
    ("prepare", "operation"),
    [
        ("", "torch.ones(10 * MIB).cumsum(0)"),
        ("torch.save([torch.ones(2 * MIB) for _ in range(30)], 'a.pt')", "sum(x.sum() for x in torch.load('a.pt'))"),
        ("", "nn.LSTM(128, 128)(torch.ones(100, 64, 128))[0].sum().backward()"),
    ],
    ids=["a line too long to tile", "a checkpoint larger than the limit", "a fused LSTM"],
)
def test_it_runs_inside(prepare, operation, tmp_path):
    code = f"""
        {prepare}
        base = start_measuring()
        with outsize.budget(base + 130 * MIB):
            {operation}
        answer(peak=status("VmHWM") - base)
        """
    assert fresh_process.run(code, tmp_path)["peak"] <= 130 * MIB


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter names a system call by its number")
def test_where_a_sandbox_forbids_remapping_the_portable_path_takes_over(tmp_path):
    found = fresh_process.run(
        """
        import ctypes, struct
        os.environ.pop("OUTSIZE_PORTABLE", None)
        # A seccomp filter for this process: `mremap` fails with EPERM, and all else is allowed.
        rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 25), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        prctl = ctypes.CDLL(None).prctl
        assert not prctl(38, 1, 0, 0, 0) and not prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))
        base = start_measuring()
        with outsize.budget(base + 80 * MIB):
            kept = [torch.full([MIB], float(n)) for n in range(60)]
            total = float(sum(tensor.roll(1).mean() for tensor in kept))
        answer(total=total, peak=status("VmHWM") - base)
        """,
        tmp_path,
    )
    assert found["total"] == sum(range(60))
    assert found["peak"] <= 80 * MIB
