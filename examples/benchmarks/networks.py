"""The networks that are timed, written once and built for either framework.

A layer is `("conv", inputs, outputs, kernel, stride, padding, groups)`, where the last three may be
left out; `("linear", inputs, outputs)`; `("norm", channels)`; or just a name.
"""

RELU, POOL, AVERAGE, UP, FLAT = ("relu",), ("pool",), ("average",), ("up",), ("flatten",)

# fmt: off
STANDARD = {
    "lenet": [
        ("conv", 1, 6, 5, 1, 2), RELU, POOL, ("conv", 6, 16, 5), RELU, POOL, FLAT,
        ("linear", 400, 120), RELU, ("linear", 120, 84), RELU, ("linear", 84, 10),
    ],
    "keras": [
        ("conv", 1, 32, 3), RELU, POOL, ("conv", 32, 64, 3), RELU, POOL, FLAT, ("linear", 1600, 10),
    ],
    "wide": [
        ("conv", 1, 32, 3), RELU, ("conv", 32, 64, 3), RELU, POOL, FLAT,
        ("linear", 9216, 128), RELU, ("linear", 128, 10),
    ],
    "small": [
        ("conv", 1, 16, 5), POOL, ("norm", 16), RELU, ("conv", 16, 32, 5), POOL, ("norm", 32), RELU,
        FLAT, ("linear", 512, 128), RELU, ("linear", 128, 10),
    ],
    "autoencoder": [
        ("conv", 1, 16, 3, 1, 1), RELU, POOL, ("conv", 16, 32, 3, 1, 1), RELU, POOL,
        UP, ("conv", 32, 16, 3, 1, 1), RELU, UP, ("conv", 16, 1, 3, 1, 1),
    ],
}

# To show that nothing is tuned to the shapes above. These see the digits in three colours.
UNUSUAL = {
    "odd": [
        ("conv", 3, 13, 3, 1, 1), ("norm", 13), RELU, POOL, ("conv", 13, 27, 4), RELU, AVERAGE,
        FLAT, ("linear", 675, 10),
    ],
    "strided": [
        ("conv", 3, 24, 5, 2, 2), RELU, ("conv", 24, 40, 3, 2, 1), RELU, FLAT, ("linear", 1960, 10),
    ],
    "depthwise": [
        ("conv", 3, 32, 3, 2, 1), RELU, ("conv", 32, 32, 3, 1, 1, 32), ("norm", 32), RELU,
        ("conv", 32, 48, 1), RELU, POOL, FLAT, ("linear", 2352, 10),
    ],
}

# One layer each, with the shape of one sample.
OPERATORS = {
    "conv 1 to 32, 3x3, on 28x28": (("conv", 1, 32, 3), (1, 28, 28)),
    "conv 32 to 64, 3x3, on 26x26": (("conv", 32, 64, 3), (32, 26, 26)),
    "depthwise conv 32, 3x3, on 14x14": (("conv", 32, 32, 3, 1, 1, 32), (32, 14, 14)),
    "max pool, 32x26x26": (POOL, (32, 26, 26)),
    "average pool, 32x26x26": (AVERAGE, (32, 26, 26)),
    "upsample, 16x14x14": (UP, (16, 14, 14)),
    "batch norm, 32x26x26": (("norm", 32), (32, 26, 26)),
    "ReLU, 32x26x26": (RELU, (32, 26, 26)),
    "linear 9216 to 128": (("linear", 9216, 128), (9216,)),
}
# fmt: on

NETWORKS = STANDARD | UNUSUAL


def build(layers, nn):
    """A Sequential from `minidl.nn` or `torch.nn`."""
    is_torch = hasattr(nn, "Conv2d")
    conv = nn.Conv2d if is_torch else nn.Conv2D
    makers = {
        "conv": lambda *sizes: conv(*sizes[:5], groups=sizes[5] if len(sizes) > 5 else 1),
        "linear": nn.Linear,
        "norm": nn.BatchNorm2d if is_torch else nn.BatchNorm2D,
        "relu": nn.ReLU,
        "pool": lambda: nn.MaxPool2d(2) if is_torch else nn.MaxPool2D(2),
        "average": lambda: nn.AvgPool2d(2) if is_torch else nn.AvgPool2D(2),
        "up": lambda: nn.Upsample(scale_factor=2) if is_torch else nn.UpSampling2D(2),
        "flatten": nn.Flatten,
    }
    return nn.Sequential(*[makers[kind](*sizes) for kind, *sizes in layers])
