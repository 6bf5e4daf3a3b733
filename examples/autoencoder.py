"""A denoising autoencoder: pooling on the way down, UpSampling2D on the way up."""

from common import save_rows, start

import minidl
from minidl import nn, optim
from minidl.data import DataLoader
from minidl.nn import functional as F


class Autoencoder(nn.Module):
    def __init__(self, channels):
        self.encoder = nn.Sequential(
            nn.Conv2D(channels, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2, ceil_mode=True),
            nn.Conv2D(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2, ceil_mode=True),
        )  # fmt: skip
        self.decoder = nn.Sequential(
            nn.UpSampling2D(2), nn.Conv2D(32, 16, 3, padding=1), nn.ReLU(),
            nn.UpSampling2D(2), nn.Conv2D(16, channels, 3, padding=1),
        )  # fmt: skip

    def forward(self, x):
        height, width = x.shape[2:]  # sizes that 4 does not divide come back a little larger
        return self.decoder(self.encoder(x))[:, :, :height, :width]


def add_noise(x):
    return (x + 0.4 * minidl.randn(x.shape)).clip(0, 1)


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=3, picture="denoised.png")
    model = minidl.compile(Autoencoder(train.input_shape[0]))
    optimizer = optim.Adam(model.parameters(), lr=0.003)
    clean, _ = next(iter(DataLoader(test, 1000)))
    noisy = add_noise(clean)
    print(f"noisy images: squared error {F.mse_loss(noisy, clean).item():.4f}")

    for epoch in range(1, args.epochs + 1):
        for x, _ in DataLoader(train, 64, shuffle=True):
            loss = F.mse_loss(model(add_noise(x)), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with minidl.no_grad():
            denoised = model(noisy)
        print(f"epoch {epoch}: squared error {F.mse_loss(denoised, clean).item():.4f}")

    save_rows({"clean": clean[:10], "noisy": noisy[:10], "denoised": denoised[:10]}, args.out)
