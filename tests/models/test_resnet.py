"""ResNet-18 beside the same network written with PyTorch's functions."""

import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import models

NAME = "timm/resnet18.a1_in1k"


def torch_logits(torch, weights, x):
    T = torch.nn.functional

    def conv_norm(x, conv, norm, stride=1):
        weight = weights[f"{conv}.weight"]
        x = T.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return T.batch_norm(x, *(weights[f"{norm}.{key}"] for key in keys))

    x = T.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)]:
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
        x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = (x + conv_norm(y, f"{block}.conv2", f"{block}.bn2")).relu()
    return T.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.peers
def test_the_public_weights_give_pytorchs_logits(backend, rng):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    if backend.name == "reference":  # whose loops would take hours
        minidl.set_backend("plain")
    x = rng.standard_normal((2, 3, 224, 224), "float32")
    weights = load_file(hub.hf_hub_download(NAME, "model.safetensors"))
    expected = torch_logits(torch, weights, torch.tensor(x))
    model = models.resnet18(weights=NAME).eval()
    assert model.state_dict().keys() == weights.keys()
    with minidl.no_grad():
        for version in (model, minidl.compile(model)):
            assert_allclose(version(minidl.tensor(x)).numpy(), expected, 0, 1e-4)


def test_a_file_for_other_classes_fills_all_but_the_last_layer(tmp_path):
    saved = models.resnet18(5).state_dict()
    minidl.save(saved, tmp_path / "weights.safetensors")
    same, other = (models.resnet18(n, tmp_path / "weights.safetensors") for n in (5, 3))
    assert minidl.allclose(same.fc.weight, saved["fc.weight"])
    assert minidl.allclose(other.layer4[1].conv2.weight, saved["layer4.1.conv2.weight"])
    assert other.eval()(minidl.ones(1, 3, 40, 33)).shape == (1, 3)


def test_a_missing_file_is_not_looked_for_online():
    with pytest.raises(FileNotFoundError, match="missing"):
        models.resnet18(weights="folder/missing.safetensors")
