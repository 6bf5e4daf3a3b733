"""The options and the set-up that the examples share."""

import argparse
import sys

import minidl
from minidl import optim
from minidl._support.extras import require

DIGIT = (1, 28, 28)
CHECKPOINTS = [("--run", "")]  # a folder in which training is saved, and from which it goes on


def start(description, epochs, data="sample", picture=None, shape=None, options=()):
    """Read the command line, and return `(args, train, held_out)`.

    Image files are resized to `shape`. `options` are more `(flag, default)` pairs.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default=data, help=f"a name or a path (default: {data})")
    parser.add_argument("--backend", default="auto", help="auto, numpy, numba, cupy or plain")
    parser.add_argument("--epochs", type=int, default=epochs, help=f"default: {epochs}")
    if picture:
        parser.add_argument("--out", default=picture, help=f"the picture (default: {picture})")
    for flag, default in options:
        parser.add_argument(
            flag, type=type(default), default=default, help=f"default: {default or None}"
        )
    args = parser.parse_args()
    try:
        if args.epochs < 1:
            raise ValueError("--epochs must be 1 or more")
        if picture:  # fail now, not after training
            require("matplotlib", "plot", "Saving a picture")
        minidl.set_backend(args.backend)
        train, test = minidl.data.load(args.data, shape=shape)
        if shape == DIGIT and train.input_shape != DIGIT:
            raise ValueError(f"this model takes images of shape {DIGIT}, not {train.input_shape}")
    except (ValueError, OSError, RuntimeError) as error:
        parser.error(str(error))
    minidl.manual_seed(0)
    part = "test"
    if test is None or test.labels is None:
        (train, test), part = train.split(0.1), "validation"
    print(f"data {args.data}, scored on its {part} part; backend {minidl.get_backend().name}")
    return args, train, test


def train_classifier(model, train, test, epochs, transform=None):
    """Train with AdamW on a one-cycle schedule, and print each epoch's accuracy."""
    batches = minidl.data.DataLoader(train, 64, shuffle=True, transform=transform)
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.OneCycleLR(optimizer, 0.005, epochs * len(batches), pct_start=0.2)
    minidl.fit(
        model,
        batches,
        optimizer,
        epochs=epochs,
        schedule=schedule,
        validation=test,
        compile=True,
        progress=sys.stderr.isatty(),
        on_epoch=lambda e: print(f"epoch {e['epoch']}: accuracy {e['validation_accuracy']:.2%}"),
    )


def save_rows(rows, path, captions=()):
    """Save a picture with a row for each `title: images`, where images are `(N, C, H, W)`."""
    from matplotlib.figure import Figure

    count = len(next(iter(rows.values())))
    figure = Figure((count + 1.4, len(rows) + (0.4 if captions else 0.1)), layout="constrained")
    grid = figure.subplots(len(rows), count, squeeze=False)
    for cells, (title, images) in zip(grid, rows.items(), strict=True):
        cells[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for axes, image in zip(cells, images.numpy().clip(0, 1), strict=True):
            axes.imshow(image.transpose(1, 2, 0), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    for axes, caption in zip(grid[-1], captions, strict=False):
        axes.set_xlabel(caption[:14], parse_math=False)
    figure.savefig(path)
    print(f"saved {path}")
