"""Write a trained model as an ONNX file."""

import argparse
import json
from pathlib import Path

import minidl
from minidl.cli import options
from minidl.export import to_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the file to write (default: DIR/model.onnx)"
    )


def run(args: argparse.Namespace) -> None:
    trained = options.open_run(args)
    out = args.out or args.folder / "model.onnx"
    if out.suffix == ".safetensors":  # a slip that would overwrite the run itself
        raise ValueError(f"{out} is a name for weights. Choose another --out, such as model.onnx")
    channels, height, width = trained.input_shape
    metadata = {
        "model": trained.model_name,
        "class_names": json.dumps(trained.class_names, ensure_ascii=False),
        "input": f"float32 (batch, {channels}, {height}, {width}), channels first, from 0 to 1",
        "output": f"float32 (batch, {len(trained.class_names)}), class scores before softmax",
    }
    to_onnx(trained.model, minidl.zeros(1, *trained.input_shape), out, metadata=metadata)
    print(f"Wrote {out}\ninput:  {metadata['input']}\noutput: {metadata['output']}")
