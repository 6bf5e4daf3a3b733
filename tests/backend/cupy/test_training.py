"""The whole training path on the `cupy` backend, and what it sends between host and GPU."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn, optim
from minidl.cli import main
from minidl.data import Augment, DataLoader, Dataset
from minidl.nn import functional as F
from minidl.training import evaluate, fit, trainer
from tests.compiler.networks import RandomNetwork
from tests.compiler.test_results import check_network

if "cupy" not in minidl.available_backends():
    pytest.skip("needs a GPU, or .ci/cupy", allow_module_level=True)

OPTIMISERS = {
    "sgd": lambda params: optim.SGD(params, 0.05),
    "nesterov": lambda params: optim.SGD(params, 0.05, 0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda params: optim.Adam(params, 0.01, weight_decay=0.01),
    "adamw": lambda params: optim.AdamW(params, 0.01),
    "rmsprop": lambda params: optim.RMSprop(params, 0.001, momentum=0.5, centered=True),
    "adadelta": lambda params: optim.Adadelta(params, weight_decay=0.01),
}


def bars(count):
    """Noisy 12x12 images of one bright row (class 0) or column (class 1)."""
    rng = np.random.default_rng(count)
    images, labels = rng.integers(0, 60, (count, 12, 12), np.uint8), np.arange(count) % 2
    for image, label in zip(images, labels, strict=True):
        (image.T if label else image)[rng.integers(2, 10)] = 255
    return Dataset(images, labels)


def network(dropout=0.0):
    minidl.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2D(1, 4, 3, padding=1, bias=False), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.UpSampling2D(), nn.Conv2D(4, 4, 3), nn.GELU(), nn.AvgPool2D(2, padding=1)),
        *(nn.AdaptiveMaxPool2D(2), nn.Dropout(dropout), nn.Flatten(), nn.Linear(16, 2)),
    )


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
    optim.clip_grad_norm(model.parameters(), 0.5)
    optimizer.step()


def weights_of(model):
    return np.concatenate([tensor.numpy().ravel() for tensor in model.state_dict().values()])


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_optimiser_trains_as_on_the_cpu(name, gpu):
    def trained():
        model = network().astype("float64")
        optimizer = OPTIMISERS[name](model.parameters())
        for x, y in DataLoader(bars(24), 8, shuffle=True):
            step(model, optimizer, x.astype("float64"), y)
        return weights_of(model)

    on_gpu = trained()
    with minidl.use_backend(minidl.Backend()):
        assert_allclose(on_gpu, trained(), atol=1e-7)


@pytest.mark.parametrize("has_room", [True, False])
def test_one_seed_gives_the_batches_of_the_cpu(has_room, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "has_room_for", lambda _: has_room)

    def batches():
        minidl.manual_seed(1)
        return list(DataLoader(bars(20), 8, True, transform=Augment(2, 10, 0.1, flip=True)))

    on_gpu = batches()
    with minidl.use_backend(minidl.Backend()):
        for (x, y), (cpu_x, cpu_y) in zip(on_gpu, batches(), strict=True):
            assert x.device == y.device == "cuda"
            assert_allclose(x.numpy(), cpu_x.numpy(), atol=1e-5)
            assert_array_equal(y.numpy(), cpu_y.numpy())


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_training_step_moves_nothing_between_host_and_gpu(name, host):
    model = network(dropout=0.2)
    optimizer, batches = OPTIMISERS[name](model.parameters()), iter(DataLoader(bars(24), 8, True))
    step(model, optimizer, *next(batches))
    host.reset_counts()
    for x, y in batches:
        step(model, optimizer, x, y)
    assert host.launches and not host.transfers


def test_fit_waits_for_the_gpu_only_to_report(host, monkeypatch):
    monkeypatch.setattr(trainer, "REPORT_SECONDS", np.inf)

    def waits(batch_size):
        model, loader = network(0.2), DataLoader(bars(32), batch_size, True, transform=Augment(1))
        host.reset_counts()
        fit(model, loader, progress=False)
        evaluate(model, loader, progress=False)
        return host.transfers["to_host"] + host.transfers["wait"]

    assert waits(batch_size=2) == waits(batch_size=16)


def test_moving_the_model_is_all_that_fit_needs(gpu):
    with minidl.use_backend("numpy"):
        model = network(dropout=0.1).to("cuda")
        optimizer = optim.AdamW(model.parameters(), 0.02)
        fit(model, DataLoader(bars(128), 16, True), optimizer, epochs=4, progress=False)
        on_gpu = evaluate(model, bars(40), progress=False)
        on_cpu = evaluate(model.to("cpu"), bars(40), progress=False)
    assert on_gpu.accuracy >= 0.95
    assert on_gpu.loss == pytest.approx(on_cpu.loss, rel=1e-3)


def test_a_resumed_run_repeats_exactly(gpu, tmp_path):
    def trained(folder, epochs):
        model = network(dropout=0.2)
        fit(model, bars(16), epochs=epochs, out=tmp_path / folder, resume=True, progress=False)
        return weights_of(model)

    trained("split", 1)
    assert_array_equal(trained("split", 2), trained("whole", 2))


def test_the_command_trains_on_the_gpu_and_evaluates_on_the_cpu(gpu, tmp_path, capsys):
    train, _ = minidl.data.load("sample")
    data, out = str(tmp_path / "digits.npz"), str(tmp_path / "run")
    images, labels = train.images[:100], train.labels[:100]
    np.savez(data, x_train=images, y_train=labels, x_test=images[:50], y_test=labels[:50])

    def result_of(*arguments):
        with pytest.MonkeyPatch.context() as patch:  # or the fixture would overrule --backend
            patch.setattr(minidl.core.backends.thread_choice, "backend", None)
            assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    options = "--data", data, "--out", out, "--epochs", "3", "--batch-size", "20"
    trained = result_of("train", "--backend", "cupy", *options)
    assert trained["backend"] == "cupy" and trained["test_accuracy"] > 0.5
    evaluated = result_of("evaluate", out, "--backend", "numpy")
    assert evaluated["accuracy"] == trained["test_accuracy"]


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_gives_the_textbooks_results(gpu, seed, monkeypatch):
    monkeypatch.setattr(type(gpu), "dropout_mask", minidl.Backend.dropout_mask)  # the CPU's masks
    check_network(RandomNetwork, seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("last", [nn.ReLU, nn.Tanh])
def test_max_pooling_adds_the_bias_of_the_convolution_before_it(gpu, dtype, bias, last):
    conv = nn.Conv2D(4, 6, 3, groups=2, bias=bias)
    model = nn.Sequential(conv, nn.MaxPool2D(3, 2, padding=1), last()).astype(dtype)
    x = minidl.randn(5, 4, 9, 8).astype(dtype)
    results = []
    for y in (minidl.compile(model)(x), model(x)):
        results.append([y, *minidl.grad((y * y).sum(), list(model.parameters()))])
    for compiled, expected in zip(*results, strict=True):
        assert_allclose(compiled.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("prepare", "most"), [(minidl.compile, 50), (lambda x: x, 90)])
def test_a_step_of_the_small_model_takes_few_launches(prepare, most, host):
    model = prepare(minidl.models.build("small"))
    optimizer = optim.AdamW(model.parameters())
    x, y = minidl.rand(64, 1, 28, 28), minidl.randint(10, (64,))
    for _ in range(2):
        host.reset_counts()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert not host.transfers and 0 < host.launches.total() <= most, host.launches
