"""Time minidl beside PyTorch, and print the ratios as Markdown tables. Below 1, minidl is faster.

Each contender has its own process and the same threads. After a warm-up they take turns, and each
ratio is the median of the rounds' ratios, with the lowest and the highest in brackets.
"""

import argparse
import compileall
import contextlib
import importlib.metadata
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from networks import OPERATORS, STANDARD, UNUSUAL, build

import minidl

HERE = Path(__file__).parent


class Field:
    """The contenders' processes."""

    def __init__(self, args, stack):
        self.args = args
        backends = ["cupy"] if args.device == "cuda" else ["numpy", "numba"]
        self.ours = [name for name in backends if name in minidl.available_backends()]
        if not self.ours:
            sys.exit("The cupy backend cannot run here. `minidl info` says why.")
        self.names = [*self.ours, "torch", "torch-tuned"]
        self.pairs = [(ours, "torch") for ours in self.ours] + [(self.ours[-1], "torch-tuned")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.workers = {
            name: stack.enter_context(
                subprocess.Popen(self.command("worker.py", name, args.device), **pipes)
            )
            for name in self.names
        }

    def command(self, script, name, *more):
        return [sys.executable, HERE / script, name, str(self.args.threads), *map(str, more)]

    def rounds(self, *job):
        """Each contender's seconds for `job`, round by round."""
        times = {name: [] for name in self.names}
        for _ in range(self.args.rounds):
            for name, worker in self.workers.items():
                print(json.dumps(job), file=worker.stdin, flush=True)
                times[name].append(float(worker.stdout.readline() or sys.exit(f"{name} failed")))
                time.sleep(0.05)  # until its threads have stopped spinning
        return times

    def report(self, title, results, unit=1000, mean=False):
        """A table with a row for each `name: times`."""
        rows = [[title, *self.names, *(f"{a} / {b}" for a, b in self.pairs)]]
        medians = []
        for name, times in results.items():
            ratios = [np.divide(times[a], times[b]) for a, b in self.pairs]
            medians.append([np.median(ratio) for ratio in ratios])
            cells = [f"{np.median(times[contender]) * unit:.3g}" for contender in self.names]
            spreads = [f"{np.median(r):.2f} ({r.min():.2f}-{r.max():.2f})" for r in ratios]
            rows.append([name, *cells, *spreads])
        if mean:
            means = [
                f"**{statistics.geometric_mean(column):.2f}**" for column in np.array(medians).T
            ]
            rows.append(["geometric mean", *[""] * len(self.names), *means])
        print_table(rows)


def print_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def steps(field):
    size = field.args.batch_size
    results = {name: field.rounds("training_step", name, size) for name in STANDARD}
    field.report(f"training step at batch {size}, ms", results, mean=True)

    product = field.rounds("gemm", 1024)
    rate = 2 * 1024**3 / min(np.median(times) for times in product.values())
    rows = [[f"share of the best GEMM rate, {rate / 1e9:.0f} GFLOP/s", *field.names]]
    for name, times in results.items():
        work = flops(STANDARD[name], size)
        rows.append([name, *(f"{work / np.median(times[n]) / rate:.0%}" for n in field.names)])
    print_table(rows)


def flops(layers, size):
    """Three products for each layer, less the first layer's input gradient."""
    with minidl.use_backend("numpy"):
        table = minidl.summary(build(layers, minidl.nn), (size, 1, 28, 28))
    return 2 * (3 * table.multiply_adds - table.rows[0].multiply_adds)


def unusual(field):
    size = field.args.batch_size
    results = {name: field.rounds("training_step", name, size) for name in UNUSUAL}
    field.report("training step of other networks, ms", results, mean=True)


def inference(field):
    results = {name: field.rounds("inference", name) for name in STANDARD}
    field.report("one image, ms", results, mean=True)


def operators(field):
    results = {name: field.rounds("operator", name, field.args.batch_size) for name in OPERATORS}
    field.report("forward and backward, ms", results)


def growth(field):
    """The autoencoder takes images of any size."""
    sizes = {"": (64,), "10 times the batch": (640,), "10 times the pixels": (64, 10)}
    seconds, megabytes = {}, {}
    for title, size in sizes.items():
        times = field.rounds("training_step", "autoencoder", *size)
        seconds[title] = np.array([np.median(times[name]) for name in field.names])
        megabytes[title] = np.array([step_memory(field, name, size) for name in field.names])
    rows = [["growth of a training step", *field.names]]
    for title in list(sizes)[1:]:
        for measure, values in {"time": seconds, "memory": megabytes}.items():
            rows.append(
                [f"{measure} at {title}", *(f"{r:.1f}" for r in values[title] / values[""])]
            )
    print_table(rows)


def step_memory(field, name, size):
    """How far a step lifts a new process's peak memory above that of a step on two images."""
    jobs = [json.dumps(["training_step", "autoencoder", *each]) + "\n\n" for each in ((2,), size)]
    command = field.command("worker.py", name, field.args.device)
    answers = subprocess.check_output(command, input="".join(jobs), text=True).split()
    return float(answers[3]) - float(answers[1])


def race(field):
    """From process start to 99% on MNIST."""
    try:
        train, test = minidl.data.load(field.args.data)
    except (OSError, ValueError) as error:
        sys.exit(f"The race needs MNIST: {error}")
    results = {
        key: {name: [] for name in field.names} for key in ("seconds", "megabytes", "accuracy")
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mnist.npz"
        np.savez(
            path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
        )
        for seed in range(field.args.rounds):
            for name in field.names:
                start = time.perf_counter()
                result = json.loads(
                    subprocess.check_output(field.command("race.py", name, path, seed))
                )
                result["seconds"] = time.perf_counter() - start
                for key, value in result.items():
                    results[key][name].append(value)
    accuracies = results.pop("accuracy")
    field.report("process start to the end of one epoch", results, unit=1)
    lowest = [f"{name} {min(values):.2%}" for name, values in accuracies.items()]
    print(f"Lowest test accuracy: {', '.join(lowest)}\n")


def startup(field):
    code = (
        "import numpy, time; t = time.perf_counter(); import minidl; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    print(f"`import minidl` adds {statistics.median(times):.3f} s to NumPy's import.\n")


def main():
    measures = {
        f.__name__: f for f in (steps, unusual, inference, operators, growth, race, startup)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures)} (default: all)")
    parser.add_argument("--data", default="mnist", help="all of MNIST, for the race")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=minidl.get_num_threads())
    args = parser.parse_args()
    if unknown := set(args.measures) - set(measures):
        parser.error(f"unknown measure {unknown.pop()!r}: choose from {', '.join(measures)}")
    if min(args.batch_size, args.rounds, args.threads) < 1:
        parser.error("--batch-size, --rounds and --threads must be 1 or more")
    if importlib.util.find_spec("torch") is None:
        parser.error('this needs PyTorch. In the minidl folder, run: pip install ".[peers]"')

    compileall.compile_dir(Path(minidl.__file__).parent, quiet=2)  # as pip did for PyTorch
    versions = ", ".join(f"{n} {importlib.metadata.version(n)}" for n in ("numpy", "torch"))
    print(f"{args.threads} threads on {args.device}; {versions}\n", flush=True)
    with contextlib.ExitStack() as stack:
        field = Field(args, stack)
        for name in args.measures or measures:
            measures[name](field)


if __name__ == "__main__":
    main()
