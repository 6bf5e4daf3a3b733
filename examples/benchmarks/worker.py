"""One contender in a process of its own: reads a job on each line, and answers with its seconds.

An empty line asks for the peak memory so far.
"""

import functools
import json
import statistics
import sys
import time

import numpy as np
from contenders import contender
from modern import MODERN
from networks import LARGER, NETWORKS, OPERATORS
from race import peak_megabytes

SECONDS_A_ROUND = 0.35


@functools.cache
def digits():
    from minidl.data import load

    train, _ = load("sample")
    return train.images[:, None], train.labels


def batch_for(us, network, size, zoom=1):
    images, labels = (array[:size] for array in digits())
    images = (images / np.float32(255) - 0.13) / 0.31
    images = images.repeat(NETWORKS[network][0][1], 1).repeat(zoom, 2)
    x = us.tensor(np.ascontiguousarray(images))
    return x, x if network == "autoencoder" else us.tensor(labels)


def training_step(us, network, size, zoom=1):
    """Forward, loss, backward and Adam."""
    model, (x, target) = us.model(NETWORKS[network]), batch_for(us, network, size, zoom)
    loss = us.functional.mse_loss if network == "autoencoder" else us.functional.cross_entropy
    return step_of(us, model, x, target, loss)


def larger_step(us, network):
    """The same on random inputs and labels."""
    shape, size, layers = LARGER.get(network) or (*MODERN[network], network)
    model, random = us.model(layers), np.random.default_rng(0)
    x = us.tensor(random.standard_normal((size, *shape), np.float32))
    labels = us.tensor(random.integers(2, size=(size, *model(x).shape[2:])))
    return step_of(us, model, x, labels, us.functional.cross_entropy)


def step_of(us, model, x, target, loss):
    optimizer = us.optimizer("Adam", model)

    def run():
        optimizer.zero_grad()
        loss(model(x), target).backward()
        optimizer.step()

    return run


def inference(us, network):
    """One image through the model in inference mode."""
    return inference_of(us, us.model(NETWORKS[network]).eval(), batch_for(us, network, 1)[0])


def larger_inference(us, network):
    """The same on a random image. ResNet-18 gets one of ImageNet's size."""
    shape, _, layers = LARGER.get(network) or (*MODERN[network], network)
    shape = (3, 224, 224) if network == "ResNet-18" else shape
    x = us.tensor(np.random.default_rng(0).standard_normal((1, *shape), np.float32))
    return inference_of(us, us.model(layers).eval(), x)


def inference_of(us, model, x):
    if hasattr(us, "inference"):
        return us.inference(model, x)

    def run():
        with us.library.no_grad():
            model(x)

    return run


def operator(us, name, size):
    """One layer's forward and backward pass. A first layer needs no gradient for its input."""
    layer, shape = OPERATORS[name]
    model, random = us.model([layer]), np.random.default_rng(0)
    x = us.tensor(random.standard_normal((size, *shape), np.float32), is_loaded=False)
    gradient = np.asarray(random.standard_normal(tuple(model(x).shape), np.float32))
    gradient = us.tensor(gradient, is_loaded=False)
    x.requires_grad = shape[0] > 1

    def run():
        x.grad = None
        model.zero_grad()
        model(x).backward(gradient)

    return run


def median_seconds(us, run):
    times, deadline = [], time.perf_counter() + SECONDS_A_ROUND
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        us.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(name, threads, device):
    us = contender(name, int(threads), device)
    us.library.manual_seed(0)
    kinds = training_step, larger_step, inference, larger_inference, operator
    jobs = {job.__name__: job for job in kinds}
    current = None
    for line in sys.stdin:
        if line == "\n":
            print(peak_megabytes(), flush=True)
            continue
        if line != current:
            job, *arguments = json.loads(line)
            current, run = line, jobs[job](us, *arguments)
            run()  # which may compile
            median_seconds(us, run)  # warm up
        print(median_seconds(us, run), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
