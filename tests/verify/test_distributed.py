"""Two gloo processes on this machine pool their data when they can, and never block each other."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_two_processes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, Path(__file__).with_name("distributed_jobs.py")]
    workers = [subprocess.Popen([*command, rank, tmp_path], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    first, second = (json.loads(worker.communicate(timeout=200)[0].splitlines()[-1]) for worker in workers)

    assert first["together"] == second["together"] == [0.5, "all", "all", []]
    (whose, note), afterwards = first["alone_and_then_together"]
    assert (whose, afterwards) == ("own", "all")
    assert "did not make the same call" in note
    assert first["monitor_alone"] == [0, 1]
    assert (first["late_once"], second["late_once"]) == ([0.0, 0.5], [1.0, 0.5])

    assert first["error_on_one"][0] == "own"
    assert "process 1 met an error" in first["error_on_one"][1]
    assert "The model failed" in second["error_on_one"]
    assert first["other_models"] == second["other_models"] == "own"
    assert first["experts"] == second["experts"] == ["own", "all"]
    assert (first["uneven_inputs"], second["uneven_inputs"]) == ([0.5], [0.5, 1.0, 1.0])

    assert first["resumed"] == second["resumed"] == [0, 1, 2]
    assert first["wrapped_part"] == ["0.module.0.0"]
    for message, words in zip(first["refused"], ["FSDP", "FSDP", "model.module"], strict=True):
        assert words in message
