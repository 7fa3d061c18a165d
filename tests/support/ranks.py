"""Long-lived processes that act as tensor-parallel ranks, so that tests start them only once."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import cloudpickle

from quadtone.cluster.cores import use_batch_scheduling

WORLD = 4


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    import torch
    import torch.distributed as dist

    gc.freeze()  # as a worker does after its imports
    gc.set_threshold(10_000)  # as in conftest.py
    torch.set_num_threads(1)
    use_batch_scheduling()
    timeout = timedelta(seconds=120)
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD, timeout=timeout
    )
    groups = {size: dist.new_group(list(range(size)), timeout=timeout) for size in (2, WORLD)}
    while message := pipe.recv_bytes():
        size, function, args = cloudpickle.loads(message)
        try:
            with torch.no_grad():
                reply = (None, function(groups[size], *args))
        except Exception as error:  # noqa: BLE001
            error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
            reply = (error, None)
        pipe.send_bytes(cloudpickle.dumps(reply))


class RankPool:
    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        # torch and diffusers are imported once, for all the ranks.
        context.set_forkserver_preload(["quadtone.workers.stages"])
        self.pipes, self.processes = [], []
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, f"{self.folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()

    def run(self, size, function, *args):
        """Each rank's `function(group, *args)`. A size of 1 runs here, with no group."""
        if size == 1:
            import torch

            with torch.no_grad():
                return [function(None, *args)]
        for pipe in self.pipes[:size]:
            pipe.send_bytes(cloudpickle.dumps((size, function, args)))
        replies = [cloudpickle.loads(pipe.recv_bytes()) for pipe in self.pipes[:size]]
        for error, _ in replies:
            if error:
                raise error
        return [result for _, result in replies]
