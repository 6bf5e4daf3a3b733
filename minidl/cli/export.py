"""Write a trained model as an ONNX file."""

import argparse
import json
from pathlib import Path

import minidl
from minidl._support.files import printable
from minidl.cli import options
from minidl.data.layout import Options
from minidl.export import to_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="the file to write (default: DIR/model.onnx)")


def run(args: argparse.Namespace) -> None:
    trained = options.open_run(args.folder, args.model)
    out = args.out or args.folder / "model.onnx"
    if out.suffix == ".safetensors":  # a slip that would overwrite the run itself
        raise ValueError(f"{out} is a name for weights. Choose another --out, such as model.onnx")
    channels, height, width = trained.input_shape
    reading = trained._options(Options(0))
    resize = {
        "channels": channels,
        "height": height,
        "width": width,
        "method": reading.resize,
        "interpolation": reading.interpolation or "bilinear",
        "crop_fraction": reading.crop_fraction or 1,
    }
    metadata = {
        "model": trained.model_name,
        "class_names": json.dumps(trained.class_names, ensure_ascii=False),
        "input": f"float32 (batch, {channels}, {height}, {width}), channels first, from 0 to 1",
        "output": f"float32 (batch, {len(trained.class_names)}), class scores before softmax",
        "resize": json.dumps(resize),
    }
    to_onnx(trained.model, minidl.zeros(1, *trained.input_shape), out, metadata=metadata)
    print(printable(f"Wrote {out}"))
    for key in ("input", "output", "resize"):
        print(f"{key + ':':<8}{metadata[key]}")
