"""Two gloo ranks that do in a tight budget what they do without one."""

import fresh_process
import pytest

_RANKS = """
    import contextlib

    def rank_main(rank, limit):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store{limit}", rank=rank, world_size=2)
        signal.alarm(60)
        with outsize.budget(limit) if limit else contextlib.nullcontext():
            found = work(rank)
        if not rank:
            open(f"found{limit}", "w").write(json.dumps(found))
        torch.distributed.barrier()
        os._exit(0)

    for limit in ("", LIMIT):
        torch.multiprocessing.start_processes(rank_main, [limit], 2, start_method="fork")
    answer(plain=json.load(open("found")), limited=json.load(open(f"found{LIMIT}")))
"""

A_HOOK_WITH_A_CALLBACK = """
    import torch._dynamo
    LIMIT = "+130MiB"

    def work(rank):
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3)))
        model, copies = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100), []

        def hook(_, bucket):
            torch.distributed.all_reduce(sums := bucket.buffer())
            copies.append(sums.clone())
            time.sleep(0.3 * rank)  # So that gloo's thread runs the other's callback.
            future = torch.distributed.all_reduce(torch.ones(1), async_op=True).get_future()
            return future.then(lambda _: sums.div_(2))

        model.register_comm_hook(None, hook)
        found = []
        for _ in range(3):
            model(torch.randn(32, 2048) + rank).square().mean().backward()
            model.zero_grad()
            found.append(copies.pop()[::9973].tolist())
        return found
"""

A_PEER_THAT_JOINS_AFTER_A_MESSAGE = """
    LIMIT = "+84MiB"

    def work(rank):
        bucket, message = torch.ones(6 * MIB), torch.ones(1)
        if rank:
            torch.distributed.recv(message, 0)
            return torch.distributed.all_reduce(bucket)
        summing = torch.distributed.all_reduce(bucket, async_op=True)
        others = [torch.rand(8 * MIB) for _ in range(4)]
        torch.distributed.send(message, 1)
        summing.wait()
        return [each[-1].item() for each in (bucket, *others)]
"""


@pytest.mark.parametrize("program", [A_HOOK_WITH_A_CALLBACK, A_PEER_THAT_JOINS_AFTER_A_MESSAGE], ids=["hook", "peer"])
def test_a_budget_changes_nothing_for(tmp_path, program):
    found = fresh_process.run(program + _RANKS, tmp_path)
    assert found["limited"] == found["plain"]
