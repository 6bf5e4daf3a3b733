"""Four networks as people write them today, each with its own `forward`, for either framework."""

# Each has the shape of one sample, and the batch size.
MODERN = {
    "ResNet-9": ((3, 32, 32), 32),
    "MobileNetV3": ((3, 96, 96), 32),
    "ConvNeXt": ((3, 64, 64), 32),
    "ViT": ((3, 32, 32), 64),
}

# MobileNetV3-small's blocks: input, hidden and output channels, kernel, stride, squeezed channels
# fmt: off
BLOCKS = [
    (16, 16, 16, 3, 2, 8), (16, 72, 24, 3, 2, 0), (24, 88, 24, 3, 1, 0), (24, 96, 40, 5, 2, 24),
    (40, 240, 40, 5, 1, 64), (40, 240, 40, 5, 1, 64), (40, 120, 48, 5, 1, 32),
    (48, 144, 48, 5, 1, 40), (48, 288, 96, 5, 2, 72), (96, 576, 96, 5, 1, 144),
    (96, 576, 96, 5, 1, 144),
]
# fmt: on


def build_modern(name, library):
    """One of MODERN, with ten classes, from minidl or from PyTorch."""
    nn, F, is_torch = library.nn, library.nn.functional, library.__name__ == "torch"
    Conv, Norm = (nn.Conv2d, nn.BatchNorm2d) if is_torch else (nn.Conv2D, nn.BatchNorm2D)
    Pool = nn.MaxPool2d if is_torch else nn.MaxPool2D

    def permute(x, *axes):
        return x.permute(axes) if is_torch else x.transpose(axes)

    def normed(inputs, outputs, kernel=3, stride=1, groups=1):
        conv = Conv(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(conv, Norm(outputs))

    class ResNet9(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pool, self.head = normed(3, 64), Pool(2), nn.Linear(512, 10)
            self.down1, self.down2, self.down3 = normed(64, 128), normed(128, 256), normed(256, 512)
            self.a1, self.b1 = normed(128, 128), normed(128, 128)
            self.a3, self.b3 = normed(512, 512), normed(512, 512)

        def forward(self, x):
            x = self.pool(F.relu(self.down1(F.relu(self.stem(x)))))
            x = x + F.relu(self.b1(F.relu(self.a1(x))))
            x = self.pool(F.relu(self.down2(x)))
            x = self.pool(F.relu(self.down3(x)))
            x = x + F.relu(self.b3(F.relu(self.a3(x))))
            return self.head(x.amax((2, 3)) if is_torch else x.max((2, 3)))

    class InvertedResidual(nn.Module):
        def __init__(self, inputs, hidden, outputs, kernel, stride, squeezed):
            super().__init__()
            self.widen = normed(inputs, hidden, 1) if hidden > inputs else None
            self.filter = normed(hidden, hidden, kernel, stride, groups=hidden)
            self.squeeze = Conv(hidden, squeezed, 1) if squeezed else None
            self.excite = Conv(squeezed, hidden, 1) if squeezed else None
            self.narrow = normed(hidden, outputs, 1)
            self.activation = F.hardswish if kernel == 5 else F.relu

        def forward(self, x):
            y = x if self.widen is None else self.activation(self.widen(x))
            y = self.activation(self.filter(y))
            if self.squeeze is not None:
                means = y.mean((2, 3), keepdims=True)
                y = y * F.hardsigmoid(self.excite(F.relu(self.squeeze(means))))
            y = self.narrow(y)
            return x + y if x.shape == y.shape else y

    class MobileNetV3(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.last = normed(3, 16, 3, 2), normed(96, 576, 1)
            self.blocks = nn.Sequential(*[InvertedResidual(*sizes) for sizes in BLOCKS])
            self.hidden, self.head = nn.Linear(576, 1024), nn.Linear(1024, 10)

        def forward(self, x):
            x = F.hardswish(self.last(self.blocks(F.hardswish(self.stem(x)))))
            return self.head(F.hardswish(self.hidden(x.mean((2, 3)))))

    class NextBlock(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.filter = Conv(width, width, 7, padding=3, groups=width)
            self.norm, self.gain = nn.LayerNorm(width), nn.Parameter(library.ones(width) / 10)
            self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            y = self.norm(permute(self.filter(x), 0, 2, 3, 1))  # (N, H, W, C)
            y = self.gain * self.narrow(F.gelu(self.widen(y)))
            return x + permute(y, 0, 3, 1, 2)

    class NextStage(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.down, self.norm = Conv(inputs, width, stride, stride), nn.LayerNorm(width)
            self.blocks = nn.Sequential(NextBlock(width), NextBlock(width))

        def forward(self, x):
            return self.blocks(permute(self.norm(permute(self.down(x), 0, 2, 3, 1)), 0, 3, 1, 2))

    class ConvNeXt(nn.Module):
        def __init__(self):
            super().__init__()
            stages = NextStage(3, 48, 4), NextStage(48, 96, 2), NextStage(96, 192, 2)
            self.stages = nn.Sequential(*stages)
            self.norm, self.head = nn.LayerNorm(192), nn.Linear(192, 10)

        def forward(self, x):
            return self.head(self.norm(self.stages(x).mean((2, 3))))

    class Encoder(nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

        def forward(self, x):
            batch, tokens, width = x.shape
            qkv = self.qkv(self.norm1(x)).reshape(batch, tokens, 3, self.heads, -1)
            q, k, v = permute(qkv, 2, 0, 3, 1, 4)  # each (N, heads, tokens, features)
            y = permute(F.scaled_dot_product_attention(q, k, v), 0, 2, 1, 3)
            x = x + self.project(y.reshape(batch, tokens, width))
            return x + self.narrow(F.gelu(self.widen(self.norm2(x))))

    class ViT(nn.Module):
        def __init__(self, width=96):
            super().__init__()
            self.patches = Conv(3, width, 4, 4)
            self.token = nn.Parameter(library.zeros(1, 1, width))
            self.positions = nn.Parameter(library.randn(1, 65, width) / 50)
            self.blocks = nn.Sequential(*[Encoder(width, heads=3) for _ in range(4)])
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

        def forward(self, x):
            x = self.patches(x).flatten(2).swapaxes(1, 2)  # (N, tokens, width)
            token = self.token.broadcast_to((len(x), 1, x.shape[2]))
            x = self.blocks(library.concatenate([token, x], 1) + self.positions)
            return self.head(self.norm(x[:, 0]))

    return dict(zip(MODERN, [ResNet9, MobileNetV3, ConvNeXt, ViT], strict=True))[name]()
