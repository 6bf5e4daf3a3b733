"""A user's script with every source of drift: `job.py OUT [EVENT COUNT]`.

The event strikes the last rank in its COUNT-th step or write. An epoch has 5 steps.
"""

import contextlib
import itertools
import json
import os
import signal
import sys

import minidl
from minidl import nn, optim
from minidl.training import EarlyStopping, distributed, fit

out, event, count = [*sys.argv[1:], "none", 0][:3]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
calls = itertools.count(1)
signals = {"ctrl-c": "SIGINT", "term": "SIGTERM", "freeze": "SIGSTOP"}


def strike(*_):
    if world.rank == world.size - 1 and next(calls) == int(count):
        if event == "raise":
            raise ValueError("this rank has failed")
        if event in signals:
            signal.raise_signal(getattr(signal, signals[event]))
        else:  # on Windows, `os.kill` ends a process without running its handler
            os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)


def loss(output, target):
    if output.requires_grad and event not in ("kill-write", "kill-on-epoch"):
        strike()
    return nn.functional.cross_entropy(output, target)


def halve_the_decay(entry):
    if event == "kill-on-epoch":
        strike()
    adam.param_groups[0]["weight_decay"] /= 2


if event == "kill-write":
    replace = os.replace
    os.replace = lambda *paths: strike() or replace(*paths)

under_mpi = "PMI_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ
with distributed.connect(3) if under_mpi else contextlib.nullcontext(distributed.World()) as world:
    train, test = minidl.data.load("data.npz")
    out = out if world.rank == 0 else "elsewhere"  # as without a shared file system
    minidl.manual_seed(world.rank)
    hidden = nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1D(8), nn.ReLU(), nn.Dropout(0.3)
    model = nn.Sequential(*hidden, nn.Linear(8, 3))
    loader = minidl.data.DataLoader(train, 8, shuffle=True, transform=minidl.data.Augment(shift=1))
    adam = optim.Adam(model.parameters(), weight_decay=0.1)
    options = {"schedule": optim.OneCycleLR(adam, 0.05, 15), "validation": test, "world": world}
    options["metrics"] = {"top": lambda output, _: output.max(1).mean()}
    options["callbacks"] = [optim.EMA(model, 0.5), EarlyStopping("top", 9, mode="min")]
    options |= {"step_losses": True, "on_epoch": halve_the_decay}
    history = fit(model, loader, adam, epochs=3, loss=loss, out=out, resume=True, **options)
    weights = {key: value.numpy().tolist() for key, value in model.state_dict().items()}
    assert all(other == weights for other in world.gather(weights))
    world.print(json.dumps([weights, [{**epoch, "seconds": None} for epoch in history]]))
