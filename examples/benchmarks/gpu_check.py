"""Check the cupy backend on a real GPU: run the tests, train on MNIST, and time beside PyTorch.

The exit status is 0 if every part ran and MNIST reached its accuracy. Times are only reported.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import minidl
from minidl import models, optim
from minidl.nn import functional as F
from minidl.training import evaluate, fit

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("tests", "mnist", "steps")
TARGET_ACCURACY, TARGET_SECONDS = 0.99, 3


def python(*arguments, **environment):
    """Run Python in the project's folder. Returns whether it succeeded."""
    print("\n$ python", *arguments, flush=True)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode == 0


def train_one_epoch(train):
    """A new `small` model after one epoch, and the seconds that took, with the data's upload."""
    minidl.manual_seed(0)
    model = models.build("small", train.input_shape, train.num_classes)
    model[0].adapt(train)
    batches = minidl.data.DataLoader(train, 128, shuffle=True)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.OneCycleLR(optimizer, 0.005, len(batches), pct_start=0.2)
    loss = functools.partial(F.cross_entropy, label_smoothing=0.1)

    minidl.get_backend().synchronize()
    start = time.perf_counter()
    fit(model, batches, optimizer, loss=loss, schedule=schedule, progress=False)
    minidl.get_backend().synchronize()
    return model, time.perf_counter() - start


def check_mnist(source):
    """Train twice: once to compile the kernels and fill the memory pool, and once to measure."""
    try:
        train, test = minidl.data.load(source)
        if test is None:
            raise ValueError(f"{source} has no test part")
    except (ValueError, OSError) as error:
        print(f"\ncould not load the data: {error}")
        return False
    _, first_seconds = train_one_epoch(train)
    model, seconds = train_one_epoch(train)
    accuracy = evaluate(model, test, progress=False).accuracy
    is_met = accuracy >= TARGET_ACCURACY and seconds < TARGET_SECONDS
    print(
        f"\n{source} on the {minidl.get_backend().name} backend: test accuracy {accuracy:.2%} "
        f"after {seconds:.2f} s (the warm-up took {first_seconds:.2f} s). The target of "
        f"{TARGET_ACCURACY:.0%} in under {TARGET_SECONDS} s is {'met' if is_met else 'missed'}"
    )
    return accuracy >= TARGET_ACCURACY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="a folder with MNIST, to save the download")
    parser.add_argument("--only", choices=PARTS, help="run one part")
    args = parser.parse_args()
    try:
        minidl.set_backend("cupy")
    except RuntimeError as error:
        sys.exit(f"gpu_check: {error}")

    parts = [args.only] if args.only else PARTS
    results = {"info": python("-m", "minidl", "info")}
    if "tests" in parts:
        results["tests"] = python("-m", "pytest", "-q", MINIDL_BACKEND="cupy")
    if "mnist" in parts:
        results["mnist"] = check_mnist(args.data)
    if "steps" in parts:
        compare = "examples/benchmarks/compare.py", "steps", "--device", "cuda", "--batch-size"
        results |= {f"steps at {size}": python(*compare, size) for size in ("64", "512")}

    print(f"\nOn {minidl.get_backend().describe_device()}")
    for part, passed in results.items():
        print(f"  {part}: {'passed' if passed else 'FAILED'}")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
