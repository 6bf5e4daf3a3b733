"""Gradients for the image, not the weights: a saliency map, and digits that fool the model."""

from common import save_rows, start, train_classifier

import minidl
from minidl.data import DataLoader
from minidl.nn import functional as F

BUDGET = 0.1  # how far an attack may move a pixel, on the scale from 0 to 1


def input_gradient(score, images):
    """The gradient of the number `score(images)` with respect to the images."""
    images = minidl.tensor(images, requires_grad=True)
    return minidl.grad(score(images), [images])[0]


def saliency(model, images):
    """How much each pixel moves the best class's score, scaled to 1 in each image."""
    strength = abs(input_gradient(lambda x: model(x).max(1).sum(), images)).max(1, keepdims=True)
    return strength / (strength.max((2, 3), keepdims=True) + 1e-12)


def attack(model, images, labels):
    """The fast gradient sign method: move every pixel the way that raises the loss."""
    gradient = input_gradient(lambda x: F.cross_entropy(model(x), labels), images)
    return (images + minidl.where(gradient > 0, BUDGET, -BUDGET)).clip(0, 1)


if __name__ == "__main__":
    args, train, test = start(__doc__, epochs=2, picture="saliency.png")
    model = minidl.models.build("small", train.input_shape, train.num_classes)
    train_classifier(model, train, test, args.epochs)
    model.eval()

    images, labels = next(iter(DataLoader(test, 500)))
    attacked = attack(model, images, labels)
    before, after = model(images).argmax(1), model(attacked).argmax(1)
    print(
        f"accuracy on {len(images)} images: {(before == labels).mean():.1%}, "
        f"and after the attack {(after == labels).mean():.1%}"
    )
    fooled = (before == labels) & (after != labels)
    shown = fooled.numpy().argsort(kind="stable")[-10:]  # fooled ones, as far as there are any
    print(f"shown: {labels[shown].tolist()}, taken for {after[shown].tolist()}")
    maps = saliency(model, images[shown])
    save_rows({"image": images[shown], "saliency": maps, "attacked": attacked[shown]}, args.out)
