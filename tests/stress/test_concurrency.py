"""Python threads, DataLoader workers, and a thread count that changes under a call."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

from tests.ops.harness import assert_accurate, threads
from tests.stress.replay import forward_calls, replay
from torchx_ops.check.accuracy import as_tuple, leaves, outputs_and_gradients, upstream
from torchx_ops.check.cases import CASES


def largest_of_each_function():
    """These have enough work to be shared among threads."""
    by_size = sorted(CASES, key=lambda case: sum(x.numel() for x in case.make()))
    return list({case.name.partition("-")[0]: case for case in by_size}.values())


@pytest.fixture(scope="module")
def cases():
    return largest_of_each_function()


def test_python_threads_at_once_change_no_bit(cases):
    calls = [call for case in cases for call in forward_calls(case)]
    together = Barrier(4, timeout=120)

    def work(start):
        """First all threads are in one op, on the same tensors, and then each is in another."""
        order = [*range(len(calls)), *((start + i) % len(calls) for i in range(len(calls)))]
        together.wait()
        return [(index, replay(*calls[index])) for index in order]

    with threads(3), ThreadPoolExecutor(together.parties) as pool:
        expected = [replay(*call) for call in calls]
        for results in pool.map(work, range(together.parties)):
            for index, actual in results:
                assert_close(actual, expected[index], rtol=0, atol=0, msg=calls[index][0].name)


class Results(Dataset):
    """Holds indices, since the cases do not pickle."""

    def __init__(self, cases):
        self.indices = [CASES.index(case) for case in cases]

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        case = CASES[self.indices[index]]
        return outputs_and_gradients(case, case.inputs(torch.float32, "cpu"))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_data_loader_workers_after_the_parent_used_its_pool(context, workers, cases):
    if context == "fork" and torch.cuda.is_available():
        pytest.skip("torch refuses backward after a fork once it has threads for GPUs")
    dataset = Results(cases)
    with threads(1):  # as in a worker
        expected = list(dataset)
    with threads(4):
        list(dataset)
        loader = DataLoader(
            dataset, None, num_workers=workers, multiprocessing_context=context, timeout=120
        )
        assert_close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("forward", "backward"), [(1, 6), (16, 1), (3, 2)])
def test_thread_count_changes_between_forward_and_backward(forward, backward, cases):
    for case in cases:
        inputs = leaves(case.inputs(torch.float32, "cpu"))
        with threads(forward):
            outputs = as_tuple(case(*inputs))
        with threads(backward):
            wanted, upstreams = [x for x in inputs if x.requires_grad], list(map(upstream, outputs))
            grads = torch.autograd.grad(outputs, wanted, upstreams, materialize_grads=True)
        assert_accurate(case, inputs, [x.detach() for x in (*outputs, *grads)])
