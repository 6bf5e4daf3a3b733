"""Training under a real mpiexec."""

import json
from pathlib import Path

import numpy as np
import pytest

import minidl

BRANCHES = """
import minidl
from minidl import nn
from minidl.training import distributed

with distributed.connect() as world:
    model = nn.Module()
    model.both, model.one, model.none = (nn.Parameter([1.0]) for _ in range(3))
    (model.both * 4 + model.one * 8 if world.rank else model.both * 8).backward()
    world.average_gradients(model, 0.25 if world.rank else 0.75)
    assert (model.both.grad.item(), model.one.grad.item(), model.none.grad) == (7, 2, None)

    data = minidl.data.load("data.npz")[0]
    shards = world.shards(minidl.data.DataLoader(data, 8))
    draws = world.gather([minidl.rand(1).item() for _ in shards])
    assert len({*draws[0], *draws[1]}) == 10
"""


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 7), (3, 8)])  # uneven and idle shards
def test_ranks_follow_one_process(python, train, ranks, batch_size):
    flags = f"--data data.npz --model lenet --epochs 2 --batch-size {batch_size} --json"
    command = f"-m minidl train --backend numpy --distributed {flags}"
    many = python(*command.split(), ranks=ranks)
    alone = json.loads(train(flags)[1])
    assert json.loads(many.stdout)["test_accuracy"] == alone["test_accuracy"]
    assert many.stderr.count("epoch 2/2") == 1 and alone["out"] == str(Path("runs/2"))
    weights = minidl.load("runs/1/model.safetensors")
    for key, value in minidl.load("runs/2/model.safetensors").items():
        np.testing.assert_allclose(weights[key].numpy(), value.numpy(), atol=1e-4)


def test_ctrl_c_on_one_rank_resumes_bit_for_bit(job):
    assert "Training can resume" in job("run", "ctrl-c", 7, ranks=2).stderr
    assert json.loads(job("run", ranks=2).stdout) == json.loads(job("unbroken", ranks=2).stdout)
    assert not Path("elsewhere").exists()


def test_a_failing_rank_ends_the_job(job):
    result = job("run", "raise", 2, ranks=2)
    assert result.returncode != 0 and "this rank has failed" in result.stderr


def test_missing_gradients_and_own_randomness(python):
    result = python("-c", BRANCHES, ranks=2)
    assert result.returncode == 0, result.stderr


def test_example(python):
    example = Path(__file__).parents[2] / "examples/distributed.py"
    assert python(example, "--data", "data.npz", ranks=2).stdout.count("on 2 ranks") == 2


def test_a_rank_that_falls_silent_ends_the_job_which_then_resumes(job):
    result = job("run", "freeze", 7, ranks=2)
    assert result.returncode != 0 and "rank 1 on" in result.stderr and "silent" in result.stderr
    assert json.loads(job("run", ranks=2).stdout) == json.loads(job("unbroken", ranks=2).stdout)
