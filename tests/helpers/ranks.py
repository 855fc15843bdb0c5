"""Runs a function on real ranks, each a process in one gloo group."""

import multiprocessing
import tempfile
import traceback

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.helpers.preload"])


def on_ranks(size, function, *args, timeout=240):
    """Each rank's result of `function(*args)`. Results travel by pickle, so return lists, not tensors."""
    results = _context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_main, args=(folder, rank, size, results, function, args), daemon=True)
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        try:
            values = {}
            while len(values) < size:
                rank, value, failure = results.get(timeout=timeout)
                assert failure is None, f"rank {rank}:\n{failure}"
                values[rank] = value
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [values[rank] for rank in range(size)]


def agreed(size, function, *args):
    """The result, which must be the same on every rank."""
    first, *others = on_ranks(size, function, *args)
    assert all(other == first for other in others)
    return first


def _main(folder, rank, size, results, function, args):
    try:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
        value = function(*args)
        dist.barrier()  # also shows that the caller's group is still open
        results.put((rank, value, None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))
