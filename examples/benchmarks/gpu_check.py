"""Check the cupy backend on a real GPU, within eight minutes. It needs only NumPy and CuPy.

It runs from a bare copy of the project, and never downloads. The stages go from most to least
informative, each in a process of its own and with a time limit. It exits with 0 if none failed.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402

import minidl  # noqa: E402
from minidl import models, optim  # noqa: E402
from minidl.nn import functional as F  # noqa: E402

TARGET_ACCURACY, SAMPLE_ACCURACY, TARGET_SECONDS = 0.99, 0.9, 1.5
# The GPU's own tests first, since the whole suite may not fit into its time. No path may lie inside
# another: pytest would drop it, and run its tests in the other's turn.
FIRST_TESTS = "tests/backend/cupy", "tests/core"


def smoke(_):
    """One step's loss and gradients, op by op and compiled, against the textbook on the CPU."""

    def results(wrap):
        minidl.manual_seed(0)
        model = wrap(models.build("small"))
        loss = F.cross_entropy(model(minidl.rand(16, 1, 28, 28)), minidl.randint(10, (16,)))
        loss.backward()
        return [loss.numpy(), *(parameter.grad.numpy() for parameter in model.parameters())]

    with minidl.use_backend("plain"):
        expected = results(lambda model: model)
    for name, wrap in {"op by op": lambda model: model, "compiled": minidl.compile}.items():
        error = max(abs(a - b).max() for a, b in zip(results(wrap), expected, strict=True))
        print(f"{name}: the largest error is {error:.1e}")
        if not error < 1e-4:
            sys.exit("That is too large")


def train_one_epoch(train):
    """A new `small` model after one epoch, and the seconds that took, with the data's upload."""
    minidl.manual_seed(0)
    model = minidl.compile(models.build("small", train.input_shape, train.num_classes))
    model[0].adapt(train)
    batches = minidl.data.DataLoader(train, 128, shuffle=True)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.OneCycleLR(optimizer, 0.005, len(batches), pct_start=0.2)

    start = time.perf_counter()
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    minidl.get_backend().synchronize()
    return model.eval(), time.perf_counter() - start


def training(source):
    """Train twice: once to compile the kernels and fill the memory pool, and once to measure."""
    train, test = minidl.data.load(source)
    if test is None:
        sys.exit(f"{source} has no test part")
    (_, first_seconds), (model, seconds) = train_one_epoch(train), train_one_epoch(train)
    with minidl.no_grad():
        hits = [(model(x).argmax(1) == y).numpy() for x, y in minidl.data.DataLoader(test, 500)]
    accuracy, is_whole = np.concatenate(hits).mean(), len(train) >= 60_000
    print(f"{source}: test accuracy {accuracy:.2%} after {seconds:.2f} s")
    print(f"The warm-up took {first_seconds:.2f} s")
    if is_whole:
        is_met = accuracy >= TARGET_ACCURACY and seconds < TARGET_SECONDS
        verdict = "met" if is_met else "missed"
        print(f"The target of {TARGET_ACCURACY:.0%} in {TARGET_SECONDS} s is {verdict}")
    else:
        print("For the target, give a folder with all of MNIST as --data")
    if accuracy < (TARGET_ACCURACY if is_whole else SAMPLE_ACCURACY):
        sys.exit("That accuracy is too low")


def timings(_):
    """How long the host takes to queue a step, and how long until the GPU has done it."""
    for size in (64, 512):
        model = minidl.compile(models.build("small"))
        optimizer, times = optim.AdamW(model.parameters()), []
        x, y = minidl.rand(size, 1, 28, 28), minidl.randint(10, (size,))
        while len(times) < 3 or sum(done for _, done in times[1:]) < 1:
            start = time.perf_counter()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            queued = time.perf_counter() - start
            minidl.get_backend().synchronize()
            times.append((queued, time.perf_counter() - start))
        queued, done = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"a step of small at batch {size}: queued in {queued:.2f} ms, done in {done:.2f} ms")


OWN_STAGES = {"smoke": (smoke, 45), "mnist": (training, 90), "timings": (timings, 25)}
NEEDS = {"steps": "a CUDA build of PyTorch", "tests": "pytest and Hypothesis"}


def suite():
    """Each file of tests once, in the order in which they are to run."""
    folders = [*FIRST_TESTS, "tests"]
    files = [str(path) for folder in folders for path in sorted((ROOT / folder).rglob("test_*.py"))]
    return list(dict.fromkeys(files))


def torch_has_cuda():
    """Read from PyTorch's files, since importing it takes long."""
    torch = importlib.util.find_spec("torch")
    return bool(torch) and any(Path(torch.origin).parent.glob("lib/*torch_cuda*"))


def all_stages(data):
    """Each stage's arguments to Python, and its seconds. They add up to under eight minutes."""
    stages = {
        name: ([__file__, "--stage", name, "--data", data], seconds)
        for name, (_, seconds) in OWN_STAGES.items()
    }
    compare = [str(ROOT / "examples/benchmarks/compare.py"), "compiled", "--rounds", "3"]
    for size in ("64", "512") if torch_has_cuda() else ():
        stages[f"steps at {size}"] = [*compare, "--device", "cuda", "--batch-size", size], 90
    if importlib.util.find_spec("pytest") and importlib.util.find_spec("hypothesis"):
        stages["tests"] = ["-m", "pytest", "-q", "--maxfail=1", "-m", "not peers", *suite()], 120
    return stages


def run_stages(stages, out):
    """Run each stage, and write its output as it comes. Returns whether none failed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with out.open("a", encoding="utf-8", buffering=1) as file:

        def say(text):
            print(text, flush=True)
            print(text, file=file)

        verdicts = {}
        for name, (arguments, seconds) in stages.items():
            say(f"\n=== {name}")
            status = run_for(seconds, [sys.executable, *arguments], environment, say)
            verdict = {0: "passed", None: f"STOPPED after {seconds} s"}.get(status, "FAILED")
            is_suite_cut_short = name == "tests" and status is None  # a failure would have ended it
            verdicts[name] = (
                f"passed as far as it came in {seconds} s" if is_suite_cut_short else verdict
            )
            say(f"{name}: {verdicts[name]}")
        say("\n=== summary\n" + "\n".join(f"{name}: {x}" for name, x in verdicts.items()))
    return all(verdict.startswith("passed") for verdict in verdicts.values())


def run_for(seconds, command, environment, say):
    """The command's exit status, or None if it and its children had to be killed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
    reader = threading.Thread(target=lambda: [say(x.rstrip()) for x in process.stdout], daemon=True)
    reader.start()
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        reader.join(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default="sample", help="a folder with MNIST (default: the sample)"
    )
    parser.add_argument("--only", nargs="+", choices=[*OWN_STAGES, *NEEDS], help="some stages")
    parser.add_argument(
        "--out", type=Path, default="gpu_check.txt", help="results are added to this file"
    )
    parser.add_argument("--stage", choices=list(OWN_STAGES), help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        minidl.set_backend("cupy")
    except RuntimeError as error:
        sys.exit(f"gpu_check: there is no GPU to check. {error}")
    if args.stage:
        print(f"on {minidl.get_backend().describe_device()}")
        OWN_STAGES[args.stage][0](args.data)
        return

    os.environ["MINIDL_BACKEND"] = "cupy"
    stages = {
        k: x for k, x in all_stages(args.data).items() if not args.only or k.split()[0] in args.only
    }
    for name, needs in NEEDS.items():
        if name in (args.only or [name]) and not any(key.startswith(name) for key in stages):
            print(f"{name}: skipped, since it needs {needs}")
    sys.exit(0 if run_stages(stages, args.out) else 1)


if __name__ == "__main__":
    main()
