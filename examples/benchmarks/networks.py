"""The networks that are timed, written once and built for either framework.

A layer is `("conv", inputs, outputs, kernel, stride, padding, groups)`, where the last three may be
left out; `("linear", inputs, outputs)`; `("norm", channels)`; or just a name. `("residual", body,
shortcut)` adds the results of two lists of layers. `("skip", body)` joins a result to its input.
"""

from modern import build_modern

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

LEAKY = ("leaky",)


def _normed(inputs, outputs, kernel=3, stride=1):
    return [("conv", inputs, outputs, kernel, stride, kernel // 2), ("norm", outputs)]


def _double(inputs, outputs):
    return [*_normed(inputs, outputs), RELU, *_normed(outputs, outputs), RELU]


def _residual(inputs, outputs, stride):
    body = [*_normed(inputs, outputs, 3, stride), RELU, *_normed(outputs, outputs)]
    return [("residual", body, _normed(inputs, outputs, 1, stride) if stride > 1 else []), RELU]


_BOTTOM = ("skip", [POOL, *_double(32, 64), UP])
# Each has the shape of one sample, and the batch size.
LARGER = {
    "U-Net": ((1, 64, 64), 16, [
        *_double(1, 16), ("skip", [POOL, *_double(16, 32), _BOTTOM, *_double(96, 32), UP]),
        *_double(48, 16), ("conv", 16, 4, 1),
    ]),
    "DCGAN": ((64,), 64, [  # the generator, and the discriminator on its images
        ("linear", 64, 128 * 49), ("unflatten", 128, 7, 7), ("norm", 128), RELU,
        ("transposed", 128, 64), ("norm", 64), RELU, ("transposed", 64, 1), ("tanh",),
        ("conv", 1, 64, 4, 2, 1), LEAKY, ("conv", 64, 128, 4, 2, 1), ("norm", 128), LEAKY,
        FLAT, ("linear", 128 * 49, 2),
    ]),
    "ResNet-18": ((3, 128, 128), 16, [
        *_normed(3, 64, 7, 2), RELU, ("pool", 3, 2, 1),
        *_residual(64, 64, 1), *_residual(64, 64, 1),
        *_residual(64, 128, 2), *_residual(128, 128, 1),
        *_residual(128, 256, 2), *_residual(256, 256, 1),
        *_residual(256, 512, 2), *_residual(512, 512, 1), ("global",), FLAT, ("linear", 512, 10),
    ]),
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
    "transposed conv 128 to 64, on 8x8": (("transposed", 128, 64), (128, 8, 8)),
    "bilinear upsampling, 16x16x16": (("blend", "bilinear"), (16, 16, 16)),
    "bicubic upsampling, 16x16x16": (("blend", "bicubic"), (16, 16, 16)),
    "cross-entropy, 4x32x32": (("per pixel",), (4, 32, 32)),
    "attention, 49x64": (("attention", 64, 4), (49, 64)),
    **{
        f"{name}, 64x16x16": (("named", name, *arguments), (64, 16, 16))
        for name, *arguments in [
            ("LeakyReLU",), ("GELU",), ("SiLU",), ("ELU",), ("Hardswish",), ("PReLU", 64),
            ("GroupNorm", 8, 64), ("InstanceNorm2D", 64), ("Dropout2D",), ("PixelShuffle", 2),
        ]
    },
}
# fmt: on

NETWORKS = STANDARD | UNUSUAL


def build(layers, library):
    """A Sequential from minidl or from PyTorch. In place of layers, a name from `modern.py`."""
    if isinstance(layers, str):
        return build_modern(layers, library)
    nn, is_torch = library.nn, library.__name__ == "torch"

    def named(name, *arguments, **options):
        return getattr(nn, name.replace("2D", "2d") if is_torch else name)(*arguments, **options)

    class Wired(nn.Module):
        def __init__(self, function, *parts):
            super().__init__()
            self.function, self.parts = function, nn.Sequential(*parts)

        def forward(self, x):
            return self.function(x, *self.parts)

    def upsampling(mode="nearest"):
        return nn.Upsample(scale_factor=2, mode=mode) if is_torch else nn.UpSampling2D(2, mode)

    def per_pixel():
        labels = library.randint(0, 4, (1, 32, 32))
        loss = nn.functional.cross_entropy
        return Wired(lambda x: loss(x, labels.broadcast_to((len(x), 32, 32))))

    makers = {
        "named": named,
        "conv": lambda *sizes: named(
            "Conv2D", *sizes[:5], groups=sizes[5] if len(sizes) > 5 else 1
        ),
        "transposed": lambda *channels: named("ConvTranspose2D", *channels, 4, 2, 1),
        "linear": nn.Linear,
        "norm": lambda channels: named("BatchNorm2D", channels),
        "relu": nn.ReLU,
        "leaky": lambda: nn.LeakyReLU(0.2),
        "tanh": nn.Tanh,
        "pool": lambda *sizes: named("MaxPool2D", *(sizes or [2])),
        "average": lambda: named("AvgPool2D", 2),
        "global": lambda: named("AdaptiveAvgPool2D", 1),
        "up": upsampling,
        "blend": upsampling,
        "flatten": nn.Flatten,
        "unflatten": lambda *shape: nn.Unflatten(1, shape),
        "per pixel": per_pixel,
        "attention": lambda *sizes: Wired(
            lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(*sizes, batch_first=True)
        ),
        "residual": lambda *paths: Wired(
            lambda x, f, g: f(x) + g(x), *[build(path, library) for path in paths]
        ),
        "skip": lambda body: Wired(
            lambda x, f: library.concatenate([x, f(x)], 1), build(body, library)
        ),
    }
    return nn.Sequential(*[makers[kind](*sizes) for kind, *sizes in layers])
