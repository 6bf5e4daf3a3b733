"""Fine-tune a ResNet-18 from ImageNet on your photographs: --data has a folder for each class."""

import json

from common import save_rows, start

import minidl
from minidl import nn, optim
from minidl.data import Augment, DataLoader
from minidl.models import Standardize
from minidl.nn import functional as F

SIZE = 128
OPTIONS = [("--weights", "timm/resnet18.a1_in1k"), ("--images", 2000)]  # at most so many
OPTIONS += [("--save", "finetune.safetensors")]


class Classifier(nn.Module):
    def __init__(self, classes, weights=None):
        self.resnet = minidl.models.resnet18(classes, weights)
        self.standardize = Standardize(3, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))

    def forward(self, x):
        x = F.interpolate(x, SIZE, mode="bilinear").broadcast_to(len(x), 3, SIZE, SIZE)
        return self.resnet(self.standardize(x))


def train_parts(parts, lr, epochs):
    """The rest of the model stays as it is, running statistics included."""
    model.freeze()
    optimizer = optim.AdamW([p for part in parts for p in part.unfreeze().parameters()])
    schedule = optim.OneCycleLR(optimizer, lr, epochs * len(batches))
    history = minidl.fit(
        model,
        batches,
        optimizer,
        epochs=epochs,
        schedule=schedule,
        validation=DataLoader(test, 32),
    )
    print(f"accuracy {history[-1]['validation_accuracy']:.1%}")


if __name__ == "__main__":
    args, train, test = start(
        __doc__, epochs=3, picture="finetune.png", shape=(3, SIZE, SIZE), options=OPTIONS
    )
    train, test = (x.subset(minidl.randperm(len(x))[: args.images].numpy()) for x in (train, test))
    batches = DataLoader(train, 32, shuffle=True, transform=Augment(shift=2, scale=0.1))
    model = minidl.compile(Classifier(train.num_classes, args.weights))

    print("The new last layer alone, so that its first errors do not spoil the rest:")
    train_parts([model.resnet.fc], lr=0.01, epochs=1)
    print("With the last two stages:")
    resnet = model.resnet
    train_parts([resnet.layer3, resnet.layer4, resnet.fc], lr=0.002, epochs=args.epochs)

    # To use it again: Classifier(classes).eval(), and load_state_dict(minidl.load(file))
    names = [str(name) for name in train.class_names or range(train.num_classes)]
    minidl.save(model.state_dict(), args.save, {"class_names": json.dumps(names)})
    print(f"saved {args.save}")

    x, _ = next(iter(DataLoader(test, 8)))
    with minidl.no_grad():
        found = model.eval()(x).argmax(axis=1).tolist()
    save_rows({"found": x}, args.out, captions=[names[label] for label in found])
