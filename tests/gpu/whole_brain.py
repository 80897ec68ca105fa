"""The whole 1 mm brain trains on a stand-in device that has 1 GiB, as it does on the CPU. It takes some minutes."""

import sys
from pathlib import Path

import stand_in

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from measuring import MIB, Setup, measure, relative_error
from workloads import brain

device = stand_in.install()
stand_in.allocator.capacity = 4096 * MIB
ours = measure(Setup(brain, device=str(device), room_bytes=1024 * MIB))
on_cpu = measure(Setup(brain, room_bytes=4096 * MIB))
error = relative_error(ours.gradients, on_cpu.gradients)
print(f"peak {ours.peak_bytes // MIB} of 1024 MiB")
print(f"losses {ours.losses} against {on_cpu.losses}, gradients off by {error:.0e}")
sys.exit(not error < 5e-3)
