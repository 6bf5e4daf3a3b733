"""The manual's example prepares an image from the file's metadata as `minidl predict` does."""

import json
import re
from pathlib import Path

import pytest

import minidl
from minidl.cli import main

onnxruntime, Image = pytest.importorskip("onnxruntime"), pytest.importorskip("PIL.Image")
PAGE = Path(__file__).parents[2] / "docs" / "export.md"


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "flags",
    ["--shape 1,12,16 --resize stretch", "--shape 3,16,12 --resize pad", "--weights timm --freeze"],
)
def test_the_example_gives_the_answers_of_predict(flags, tmp_path, monkeypatch, capsys, rng):
    monkeypatch.chdir(tmp_path)
    for i, suffix in enumerate(["jpg", "png"] * 3):
        Path("photos", "ab"[i < 3]).mkdir(parents=True, exist_ok=True)
        image, exif = Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype="u1")), Image.Exif()
        exif[0x0112] = i + 1  # its rotation
        image.resize((30 + 40 * i, 151)).save(f"photos/{'ab'[i < 3]}/{i}.{suffix}", exif=exif)
    Path("timm").mkdir()
    minidl.save(minidl.models.build("lenet", (3, 16, 16), 5).state_dict(), "timm/model.safetensors")
    config = {"input_size": [3, 16, 16], "interpolation": "bicubic", "crop_pct": 0.875}
    described = {"architecture": "lenet", "pretrained_cfg": config | {"mean": 0, "std": 1}}
    Path("timm/config.json").write_text(json.dumps(described), "utf-8")

    training = f"train --data photos --model lenet --lr 0.02 --out run --backend numpy {flags}"
    assert main(training.split()) == main(["export", "run"]) == 0
    capsys.readouterr()
    assert main(["predict", "run", "photos", "--json", "--backend", "numpy"]) == 0
    expected = json.loads(capsys.readouterr().out)["predictions"]

    example = {}
    exec(re.search(r"# classify.py\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], example)
    session = onnxruntime.InferenceSession("run/model.onnx")
    assert len({entry["confidence"] for entry in expected}) == 6
    for entry in expected:
        found = example["classify"](session, entry["image"])
        assert found == (entry["class"], pytest.approx(entry["confidence"], abs=1e-5))
