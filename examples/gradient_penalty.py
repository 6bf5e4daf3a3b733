"""Second-order gradients: penalise the loss's gradient in the image, which blunts attacks."""

from common import start
from saliency import attack

import minidl
from minidl import optim
from minidl.data import DataLoader
from minidl.nn import functional as F


def penalised_loss(model, images, labels, weight):
    images = minidl.tensor(images, requires_grad=True)
    loss = F.cross_entropy(model(images), labels, reduction="sum")
    if weight:
        # create_graph puts the gradient on the tape, so that backward can differentiate it.
        (gradient,) = minidl.grad(loss, [images], create_graph=True)
        loss = loss + weight * (gradient**2).sum()
    return loss / len(images)


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=3)
    images, labels = next(iter(DataLoader(test, 1000)))

    for weight in (0, 1):
        minidl.manual_seed(0)
        model = minidl.models.build("lenet", train.input_shape, train.num_classes)
        optimizer = optim.Adam(model.parameters(), lr=0.003)
        for _ in range(args.epochs):
            for x, y in DataLoader(train, 64, shuffle=True):
                loss = penalised_loss(model, x, y, weight)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        model.eval()
        clean, attacked = (
            (model(x).argmax(1) == labels).mean() for x in (images, attack(model, images, labels))
        )
        print(f"penalty {weight}: accuracy {clean:.1%}, and under attack {attacked:.1%}")
