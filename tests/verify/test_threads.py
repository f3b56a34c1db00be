"""Work in one thread leaves another's random numbers, warnings and model alone."""

import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import condensation as c

X = torch.linspace(-1, 1, 40)[:, None]


def draw():
    return torch.rand(1, dtype=torch.float64).item(), random.random(), np.random.random()  # noqa: NPY002


def model_that_calls(function):
    model = nn.Sequential(nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

    def hook(*_):
        function()

    model.register_forward_pre_hook(hook)
    return model


JOBS = {
    "inspect_model": lambda model: c.inspect_model(model, X),
    "a shuffling loader": lambda model: c.inspect_model(model, DataLoader(X, batch_size=20, shuffle=True)),
    "Monitor": lambda model: c.Monitor(model, X, every=1).step(1.0),
    "diagnose": lambda model: c.diagnose(model, (X, X)),
}


@pytest.mark.parametrize("job", JOBS)
def test_numbers_that_another_thread_draws_during_a_pass_never_come_again(job):
    drawn = []
    with ThreadPoolExecutor(1) as other:
        wanted, done = threading.Semaphore(0), threading.Semaphore(0)
        model = model_that_calls(lambda: (wanted.release(), done.acquire()))
        work = other.submit(JOBS[job], model)
        while not work.done():
            if wanted.acquire(timeout=0.01):
                drawn += draw()
                done.release()
        work.result()
    assert len(set(drawn)) == len(drawn) > 3


@pytest.mark.parametrize("job", JOBS)
def test_a_model_that_draws_leaves_no_trace_beside_a_thread_that_does_not(job):
    model = model_that_calls(draw)

    def next_numbers(work):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
        work(model)
        return draw()

    with ThreadPoolExecutor(1) as other:
        other.submit(time.sleep, 0.5)
        assert next_numbers(JOBS[job]) == next_numbers(lambda _: None)
        assert other.submit(lambda: (time.sleep(0.1), next_numbers(JOBS[job]))[1]).result() == next_numbers(
            lambda _: None
        )


def test_one_model_in_several_threads():
    model = model_that_calls(lambda: threading.Event().wait(0.002))
    alone = c.inspect_model(model, X).to_dict()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: c.inspect_model(model, X).to_dict(), range(9))) == [alone] * 9
    assert all(module.training for module in model.modules())
    assert model[1].num_batches_tracked == 0


def test_warnings_stay_on_during_a_sweep_on_threads_and_after_it():
    with ThreadPoolExecutor(3) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", c.CondensationWarning)
        work = pool.submit(c.sweep, activations="tanh", data="sample:fig5", steps=30, repeats=6, executor=pool)
        n_calls, is_last = 0, False
        while not is_last:
            is_last = bool(wait([work], timeout=0.01).done)
            c.epsilon_rank(np.eye(3, 9))  # too few rows
            n_calls += 1
    assert len(work.result()) == 6
    assert sum(one.category is c.CondensationWarning for one in caught) == n_calls
