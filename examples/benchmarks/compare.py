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
from subprocess import PIPE

import numpy as np
from modern import MODERN
from networks import LARGER, NETWORKS, OPERATORS, UNUSUAL

import minidl

HERE = Path(__file__).parent


class Field:
    """The contenders' processes, each started when it is first needed."""

    def __init__(self, args, stack):
        self.args, self.stack, self.workers = args, stack, {}
        backends = ["cupy"] if args.device == "cuda" else ["numpy", "numba"]
        self.ours = [name for name in backends if name in minidl.available_backends()]
        if not self.ours:
            sys.exit("The cupy backend cannot run here. `minidl info` says why.")

    def pairs(self, variant=""):
        """Each backend against default PyTorch, and the fastest against tuned PyTorch."""
        ours = [name + variant for name in self.ours]
        return [*[(name, "torch") for name in ours], (ours[-1], "torch-tuned")]

    def command(self, script, name, *more, threads=None):
        threads = threads or self.args.threads
        return [sys.executable, HERE / script, name, str(threads), *map(str, more)]

    def worker(self, name):
        """A name may end in a number of threads, as in "numba x16"."""
        if name not in self.workers:
            contender, _, threads = name.partition(" x")
            command = self.command("worker.py", contender, self.args.device, threads=threads)
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            self.workers[name] = self.stack.enter_context(process)
        return self.workers[name]

    def rounds(self, pairs, *job):
        """The seconds for `job` of each contender in `pairs`, round by round."""
        times = {name: [] for name in names_in(pairs)}
        for _ in range(self.args.rounds):
            for name in times:
                worker = self.worker(name)
                print(json.dumps(job), file=worker.stdin, flush=True)
                times[name].append(float(worker.stdout.readline() or sys.exit(f"{name} failed")))
                time.sleep(0.05)  # until its threads have stopped spinning
        return times

    def on_networks(self, title, pairs, job, *options):
        results = {name: self.rounds(pairs, job, name, *options) for name in NETWORKS}
        report(title, pairs, results, mean=True)


def names_in(pairs):
    return list(dict.fromkeys([a for a, _ in pairs] + [b for _, b in pairs]))


def report(title, pairs, results, unit=1000, mean=False):
    """A table with a row for each `name: times`."""
    names = names_in(pairs)
    rows, medians = [[title, *names, *(f"{a} / {b}" for a, b in pairs)]], []
    for name, times in results.items():
        ratios = [np.divide(times[a], times[b]) for a, b in pairs]
        medians.append([np.median(ratio) for ratio in ratios])
        cells = [f"{np.median(times[contender]) * unit:.3g}" for contender in names]
        spreads = [f"{np.median(r):.2f} ({r.min():.2f}-{r.max():.2f})" for r in ratios]
        rows.append([name, *cells, *spreads])
    if mean:
        means = [f"**{statistics.geometric_mean(column):.2f}**" for column in np.array(medians).T]
        rows.append(["geometric mean", *[""] * len(names), *means])
    print_table(rows)


def print_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def compiled(field):
    size = field.args.batch_size
    field.on_networks(
        f"compiled step at batch {size}, ms", field.pairs("-compiled"), "training_step", size
    )


def steps(field):
    size = field.args.batch_size
    field.on_networks(f"op-by-op step at batch {size}, ms", field.pairs(), "training_step", size)


def larger(field):
    pairs = field.pairs("-compiled")
    results = {name: field.rounds(pairs, "larger_step", name) for name in LARGER}
    report("compiled step of larger networks, ms", pairs, results, mean=True)


def modern(field):
    pairs = field.pairs("-compiled")
    results = {name: field.rounds(pairs, "larger_step", name) for name in MODERN}
    report("compiled step of modern networks, ms", pairs, results, mean=True)


def unusual(field):
    """Only the last three networks of `steps`."""
    pairs, size = field.pairs(), field.args.batch_size
    results = {name: field.rounds(pairs, "training_step", name, size) for name in UNUSUAL}
    report("op-by-op step of other networks, ms", pairs, results, mean=True)


def torch_compile(field):
    """It takes minutes, and needs a C++ compiler."""
    pairs = [(f"{field.ours[-1]}-compiled", "torch-compiled"), ("torch-compiled", "torch-tuned")]
    field.on_networks(
        "step beside torch.compile, ms", pairs, "training_step", field.args.batch_size
    )


def threads(field):
    """More threads should help, or at least do no harm."""
    pairs = []
    for name in [f"{backend}-compiled" for backend in field.ours]:
        pairs += [(name, f"{name} x1"), (f"{name} x{8 * field.args.threads}", name)]
    field.on_networks("compiled step, ms", pairs, "training_step", field.args.batch_size)


def inference(field):
    pairs = field.pairs("-compiled")[:-1]
    if field.args.device == "cpu" and all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])):
        pairs.append((pairs[-1][0], "onnxruntime"))
    field.on_networks("one image, ms", pairs, "inference")
    for names in (MODERN, ["ResNet-18"]):
        results = {name: field.rounds(pairs, "larger_inference", name) for name in names}
        report("one larger image, ms", pairs, results, mean=len(names) > 1)


def operators(field):
    pairs, size = field.pairs(), field.args.batch_size
    results = {name: field.rounds(pairs, "operator", name, size) for name in OPERATORS}
    report("forward and backward, ms", pairs, results)


def growth(field):
    """The autoencoder takes images of any size."""
    sizes = {"": (64,), "10 times the batch": (640,), "10 times the pixels": (64, 10)}
    pairs, seconds, megabytes = field.pairs("-compiled"), {}, {}
    for title, size in sizes.items():
        times = field.rounds(pairs, "training_step", "autoencoder", *size)
        seconds[title] = np.array([np.median(each) for each in times.values()])
        megabytes[title] = np.array([step_memory(field, name, size) for name in times])
    rows = [["growth of a training step", *names_in(pairs)]]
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
    pairs = field.pairs("-compiled")
    names = names_in(pairs)
    results = {key: {name: [] for name in names} for key in ("seconds", "megabytes", "accuracy")}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mnist.npz"
        np.savez(
            path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels
        )
        for seed in range(field.args.rounds):
            for name in names:
                start = time.perf_counter()
                result = json.loads(
                    subprocess.check_output(field.command("race.py", name, path, seed))
                )
                result["seconds"] = time.perf_counter() - start
                for key, value in result.items():
                    results[key][name].append(value)
    accuracies = results.pop("accuracy")
    report("process start to the end of one epoch", pairs, results, unit=1)
    lowest = [f"{name} {min(values):.2%}" for name, values in accuracies.items()]
    print(f"Lowest test accuracy: {', '.join(lowest)}\n")


def startup(field):
    code = (
        "import numpy, time; t = time.perf_counter(); import minidl; print(time.perf_counter() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    print(f"`import minidl` adds {statistics.median(times):.3f} s to NumPy's import.\n")


def main():
    everything = (
        compiled,
        steps,
        larger,
        modern,
        inference,
        threads,
        operators,
        growth,
        race,
        startup,
        torch_compile,
    )
    measures = {f.__name__: f for f in everything} | {"unusual": unusual}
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
        for name in args.measures or [f.__name__ for f in everything]:
            measures[name](field)


if __name__ == "__main__":
    main()
