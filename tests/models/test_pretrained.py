"""ResNet-18 and MobileNetV3 beside the same networks written with PyTorch's functions."""

import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import models


def torch_resnet(torch, weights, x):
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


def torch_mobilenet(torch, weights, x):
    """The sizes come from the weights, and not from the code that is tested."""
    T = torch.nn.functional

    def conv(x, name, stride=1):
        weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        groups = x.shape[1] // weight.shape[1]
        return T.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, groups=groups)

    def norm(x, name):
        keys = "running_mean", "running_var", "weight", "bias"
        return T.batch_norm(x, *(weights[f"{name}.{key}"] for key in keys))

    def excite(x, block):
        if f"{block}.se.conv_reduce.weight" not in weights:
            return x
        summary = conv(x.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce").relu()
        return x * T.hardsigmoid(conv(summary, f"{block}.se.conv_expand"))

    x = T.hardswish(norm(conv(x, "conv_stem", 2), "bn1"))
    x = excite(norm(conv(x, "blocks.0.0.conv_dw", 2), "blocks.0.0.bn1").relu(), "blocks.0.0")
    x = norm(conv(x, "blocks.0.0.conv_pw"), "blocks.0.0.bn2")
    for block in sorted(key[:10] for key in weights if "conv_pwl" in key):
        activate = T.relu if block.startswith("blocks.1") else T.hardswish
        stride = 2 if block[-3:] in ("1.0", "2.0", "4.0") else 1
        y = activate(norm(conv(x, f"{block}.conv_pw"), f"{block}.bn1"))
        y = activate(norm(conv(y, f"{block}.conv_dw", stride), f"{block}.bn2"))
        y = norm(conv(excite(y, block), f"{block}.conv_pwl"), f"{block}.bn3")
        x = y if block.endswith("0") else x + y
    x = T.hardswish(norm(conv(x, "blocks.5.0.conv"), "blocks.5.0.bn1"))
    x = T.hardswish(conv(x.mean((2, 3), keepdim=True), "conv_head")).flatten(1)
    return T.linear(x, weights["classifier.weight"], weights["classifier.bias"])


@pytest.mark.peers
@pytest.mark.parametrize(
    ("network", "name", "torch_logits"),
    [
        (models.resnet18, "timm/resnet18.a1_in1k", torch_resnet),
        (models.mobilenetv3_small, "timm/mobilenetv3_small_100.lamb_in1k", torch_mobilenet),
    ],
)
def test_the_public_weights_give_pytorchs_logits(backend, rng, network, name, torch_logits):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    from safetensors.torch import load_file

    if backend.name == "reference":  # whose loops would take hours
        minidl.set_backend("plain")
    x = rng.standard_normal((2, 3, 224, 224), "float32")
    weights = load_file(hub.hf_hub_download(name, "model.safetensors"))
    expected = torch_logits(torch, weights, torch.tensor(x))
    model = network(weights=name).eval()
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
