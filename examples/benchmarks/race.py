"""One epoch of MNIST from a cold start, in either framework. Prints the accuracy and peak memory.

Both run this very code: the `small` network, standardised inputs, AdamW on a one-cycle schedule,
and label smoothing. Both read the same .npz file, and turn one batch at a time into floats.
"""

import json
import sys

import numpy as np
from contenders import contender
from networks import NETWORKS


def peak_megabytes():
    """The most memory that this process has held."""
    try:  # on Linux, getrusage would count what the parent held when it forked
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    except OSError:
        if sys.platform == "win32":
            return float("nan")
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # macOS counts bytes


def main(name, threads, path, seed):
    us, data = contender(name, int(threads)), dict(np.load(path))
    us.library.manual_seed(int(seed))

    def batch(part, rows):
        pixels = data[f"x_{part}"][rows, None].astype(np.float32)
        return us.tensor((pixels / 255 - 0.1307) / 0.3081), us.tensor(data[f"y_{part}"][rows])

    model = us.model(NETWORKS["small"])
    optimizer = us.optimizer("AdamW", model)
    order = np.random.default_rng(int(seed)).permutation(len(data["y_train"]))
    starts = range(0, len(order), 64)
    schedule = us.schedule(optimizer, 0.005, len(starts), pct_start=0.2)
    for start in starts:
        x, y = batch("train", order[start : start + 64])
        optimizer.zero_grad()
        us.functional.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()

    model.eval()
    correct, count = 0, len(data["y_test"])
    with us.library.no_grad():
        for start in range(0, count, 128):
            x, y = batch("test", slice(start, start + 128))
            correct += (model(x).argmax(1) == y).sum().item()
    print(json.dumps({"accuracy": correct / count, "megabytes": peak_megabytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
