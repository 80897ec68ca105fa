"""One operation that is larger than the room stays inside it, by the kernel's count, whichever way it takes."""

import os
import textwrap

import fresh_process
import pytest
import torch
from forcing import mapped_only

MIB = 2**20

CUSTOM = """
    @torch.library.custom_op("mine::kernel", mutates_args=())
    def kernel(x: torch.Tensor) -> torch.Tensor: return {}
    kernel.register_fake(torch.empty_like)
    kernel(torch.ones(2, 2))
    def program(): return kernel(torch.rand{})
"""
# Each with the operators that take the last resort.
PROGRAMS = {
    "a fused kernel's hidden matrix": ("""
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().requires_grad_(False)
        def program(): return layer(torch.randn(1, 4000, 32))
    """, []),
    "many lookups in a large table": ("""
        def program():
            index = torch.randint(500_000, (500_000,))
            return torch.zeros(500_000, 64).index_add_(0, index, torch.rand(500_000, 64)[index])
    """, []),
    "a long sort": ("def program(): return torch.randint(1000, (6_000_000,)).sort(stable=True).indices", []),
    "a custom operator's hidden matrix": (CUSTOM.format("(x @ x.T).softmax(1) @ x", (6000, 8)), []),
    "an operator with an out=": ("def program(): return torch.rand(40_000_000).histc(50, 0, 1)", ["histc"]),
    "several results": ("def program(): return torch.geqrf(torch.rand(400_000, 5, 5, dtype=torch.double))", ["geqrf"]),
    "NumPy inside an operator": (CUSTOM.format("torch.tensor(x.numpy().cumsum(1))", (8000, 4000)), ["mine::kernel"]),
}  # fmt: skip
MARKS = {
    "many lookups in a large table": pytest.mark.slow,
    "a long sort": pytest.mark.slow,
    "several results": mapped_only,
    "NumPy inside an operator": [mapped_only, pytest.mark.slow],
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in PROGRAMS])
def test_it_fits_and_equals_plain(name, tmp_path):
    code, paged = PROGRAMS[name]
    found = fresh_process.run(
        textwrap.dedent(code)
        + textwrap.dedent("""
        base = start_measuring()
        torch.manual_seed(0)
        with outsize.budget(base + 112 * MIB) as budget:
            ours = program()
        peak, threads = status("VmHWM") - base, [torch.get_num_threads(), len(os.sched_getaffinity(0))]
        torch.manual_seed(0)
        plain = program()
        plain_peak = status("VmHWM") - base
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
        answer(peak=peak, plain_peak=plain_peak, paged=list(budget.report().paged_ops), report=str(budget.report()),
               threads=threads)
        """),
        tmp_path,
    )
    assert found["peak"] <= 112 * MIB < found["plain_peak"]
    assert found["paged"] == paged
    assert all(each in found["report"] for each in paged)
    assert found["threads"] == [torch.get_num_threads(), len(os.sched_getaffinity(0))]


@pytest.mark.slow
@mapped_only
def test_paging_again_and_again_leaves_no_files_or_mappings_behind_even_after_an_error(tmp_path):
    found = fresh_process.run(
        """
        states = []
        with outsize.budget("+100MiB") as budget:
            x = torch.ones(14_000_000, dtype=torch.int64)
            for step in range(12):
                x[-1] = -1 if step % 3 == 1 else 1
                try:
                    assert x.bincount().tolist() == [0, len(x)]
                except RuntimeError as error:
                    assert step % 3 == 1 and "non-negative" in str(error)
                maps = open("/proc/self/maps").readlines()
                states.append([len(os.listdir("/proc/self/fd")), len({m.split()[4] for m in maps if "deleted" in m})])
        if not (child := os.fork()):
            os._exit(int(torch.ones(9).sum()))
        answer(states=states, paged=budget.report().paged_ops, child=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
        tmp_path,
    )
    assert found["paged"] == {"bincount": 12}
    assert found["child"] == 9
    assert found["states"][-1][0] == found["states"][2][0]
    assert found["states"][-1][1] <= found["states"][2][1] + 2
