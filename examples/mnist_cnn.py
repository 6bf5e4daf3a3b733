"""Train a small CNN on MNIST digits, with the training loop written out."""

import argparse

import minidl
from minidl import nn, optim
from minidl.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="sample", help='"sample", "mnist" or a path')
parser.add_argument("--backend", default="auto")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

minidl.set_backend(args.backend)
minidl.manual_seed(0)
train, test = minidl.data.load(args.data)
train, test = (train, test) if test and test.labels is not None else train.split(0.1)

model = nn.Sequential(
    nn.Conv2D(1, 16, 5), nn.MaxPool2D(2), nn.BatchNorm2D(16), nn.ReLU(),  # (N, 16, 12, 12)
    nn.Conv2D(16, 32, 5), nn.MaxPool2D(2), nn.BatchNorm2D(32), nn.ReLU(),  # (N, 32, 4, 4)
    nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, train.num_classes),
)  # fmt: skip
model = minidl.compile(model)  # the same model, faster
batches = minidl.data.DataLoader(train, batch_size=64, shuffle=True)
optimizer = optim.AdamW(model.parameters())
schedule = optim.OneCycleLR(optimizer, 0.005, args.epochs * len(batches), pct_start=0.2)

for epoch in range(1, args.epochs + 1):
    model.train()
    for x, y in batches:
        loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    model.eval()
    with minidl.no_grad():
        correct = sum((model(x).argmax(1) == y).sum() for x, y in minidl.data.DataLoader(test, 128))
    print(f"epoch {epoch}: loss {loss.item():.3f}, accuracy {correct.item() / len(test):.2%}")
