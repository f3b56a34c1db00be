from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_diabetes

# These run in processes of their own.
collect_ignore = ["verify/device_jobs.py", "verify/distributed_jobs.py", "verify/stand_in_device.py"]
matplotlib.use("Agg")
matplotlib.rcParams["figure.max_open_warning"] = 0  # the examples in docstrings leave their figures open
settings.register_profile(
    "quick", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def fig5():
    x = np.linspace(-1, 1.5, 40)
    return x, np.sin(3 * x) + np.sin(6 * x) / 2


@pytest.fixture(scope="session")
def diabetes():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    return (x - x.mean(axis=0)) / x.std(axis=0), y / y.std()


@pytest.fixture(scope="session")
def same_lines():
    """Assert that two sets of rows span the same lines, in any order."""

    def check(found, expected, tolerance=1e-6):
        expected = np.atleast_2d(np.asarray(expected, dtype=float))
        expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        assert found.shape == expected.shape
        apart = np.minimum(*(np.linalg.norm(found[:, None] + s * expected, axis=2) for s in (1, -1)))
        assert max(apart.min(axis=0).max(), apart.min(axis=1).max()) < tolerance

    return check


@pytest.fixture
def sweeps_in_a_thread(monkeypatch):
    """Spare a command's sweep the start of worker processes, each of which takes seconds to import torch."""
    monkeypatch.setattr("condensation.verify.sweeps._executors._LocalWorkers", lambda n_runs: ThreadPoolExecutor(1))
