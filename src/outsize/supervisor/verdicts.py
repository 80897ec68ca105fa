"""What the supervisor says: why it has stopped a job, and the report at the end."""

import dataclasses
from pathlib import Path

from outsize.memory.report import Report
from outsize.memory.sizes import MIB, format_size
from outsize.runtime import process_tree
from outsize.runtime.process_tree import Usage
from outsize.supervisor.messages import Status

_NAMED_PROCESSES = 5


def outgrown(usages: dict[int, Usage], members: set[int], limit_bytes: int, *, is_machine_full: bool) -> str:
    """Names the largest processes, and their kinds of memory."""
    held = sum(usage.held for usage in usages.values())
    lines = [
        f"The job was stopped. It held {format_size(held)} that could not be moved out, under a limit of "
        f"{format_size(limit_bytes)}{', and the machine had no more to give' * is_machine_full}."
    ]
    largest = sorted(usages, key=lambda pid: -usages[pid].held)[:_NAMED_PROCESSES]
    for pid in largest:
        program, *arguments = process_tree.command_of(pid) or ["?"]
        name = ascii(" ".join([Path(program).name, *arguments]))[1:-1]
        kinds = ", ".join(f"{format_size(nbytes)} in {kind}" for kind, nbytes in usages[pid].kinds if nbytes >= MIB)
        lines.append(f"  {format_size(usages[pid].held):>9}  process {pid}, {name:.60}" + f": {kinds}" * bool(kinds))
    if largest[0] in members:
        cause = "Tensors and large NumPy arrays can be moved out. Python's objects and other libraries' memory cannot."
    else:
        cause = f"Process {largest[0]} has not imported torch in a Python that has outsize, so it was only counted."
    return "\n".join([*lines, cause, "Raise --memory, use fewer workers, or keep the data in arrays or tensors."])


def report(members: list[Status], peak_bytes: int, limit_bytes: int, processes: int) -> str:
    """That of the member which had the most to do, with the whole job's memory and traffic."""
    reports = [Report(**each.report) for each in members if each.report]
    nothing = Report(limit_bytes=0, peak_bytes=0, spilled_bytes=0, recomputed_ops=0, tiled_ops=0, spill_dir="disk")
    main = max(reports, key=lambda each: (each.device != "cpu", each.steps, each.spilled_bytes), default=nothing)
    whole = dataclasses.replace(main, host_peak_bytes=peak_bytes, host_limit_bytes=limit_bytes)
    if main.device == "cpu":
        written, read = sum(each.written_bytes for each in members), sum(each.read_bytes for each in members)
        whole = dataclasses.replace(
            whole, peak_bytes=peak_bytes, limit_bytes=limit_bytes, spilled_bytes=written, read_bytes=read
        )
    if not members:
        return f"{str(whole).splitlines()[0]}\nNo Python that has outsize imported torch, so memory was only counted."
    return str(whole) + f"\n{'processes':<12} up to {processes} at once" * (processes > 1)
