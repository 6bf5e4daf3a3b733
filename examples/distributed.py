"""Train a CNN on several processes, with the loop written out.

Start it with: mpiexec -n 2 python examples/distributed.py
"""

import argparse

import minidl
from minidl import models, optim
from minidl.nn import functional as F
from minidl.training import distributed, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="sample", help="a data set's name or path")
parser.add_argument("--backend", default="numpy", help="numpy, numba, cupy or reference")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

minidl.set_backend(args.backend)
with distributed.connect() as world:
    minidl.manual_seed(0)
    train, test = minidl.data.load(args.data)
    if test is None or test.labels is None:
        train, test = train.split(0.1)
    # 64 is the batch of all ranks together.
    loader = minidl.data.DataLoader(train, batch_size=64, shuffle=True)

    model = models.build("lenet", train.input_shape, max(train.num_classes, test.num_classes))
    model[0].adapt(train)
    model = minidl.compile(model)
    world.broadcast(model)  # all ranks start from the same weights
    optimizer = optim.AdamW(model.parameters(), lr=0.002)

    for epoch in range(1, args.epochs + 1):
        for x, y, weight in world.shards(loader):  # this rank's part of each batch
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            world.average_gradients(model, weight)  # all ranks take the same step
            optimizer.step()
        accuracy = evaluate(model, test, world=world).accuracy
        world.print(f"epoch {epoch}: held-out accuracy {accuracy:.2%} on {world.size} ranks")
