"""minidl and PyTorch behind the same few calls. Each imports only its own framework."""

import numpy as np
from networks import build


class Minidl:
    def __init__(self, backend, threads):
        import minidl

        minidl.set_backend(backend)
        minidl.set_num_threads(threads)
        self.library, self.functional = minidl, minidl.nn.functional
        self.synchronize = minidl.get_backend().synchronize

    def model(self, layers):
        return build(layers, self.library.nn)

    def optimizer(self, name, model):
        return getattr(self.library.optim, name)(model.parameters())

    def schedule(self, *arguments, **options):
        return self.library.optim.OneCycleLR(*arguments, **options)

    def tensor(self, array):
        if array.ndim < 4 or self.library.get_backend().device != "cpu":
            return self.library.tensor(array)
        # Channels last in memory, as a DataLoader and every image layer leave them.
        return self.library.tensor(np.moveaxis(array, 1, -1)).transpose(0, 3, 1, 2)


class Torch:
    """With `tuned`, channels-last memory and the fused optimiser."""

    def __init__(self, tuned, threads, device):
        import torch

        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # the same precision as ours
        self.library, self.functional = torch, torch.nn.functional
        self.tuned, self.device = tuned, device
        self.synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None

    def model(self, layers):
        model = build(layers, self.library.nn).to(self.device)
        return model.to(memory_format=self.library.channels_last) if self.tuned else model

    def optimizer(self, name, model):
        return getattr(self.library.optim, name)(model.parameters(), fused=self.tuned or None)

    def schedule(self, *arguments, **options):
        return self.library.optim.lr_scheduler.OneCycleLR(*arguments, **options)

    def tensor(self, array):
        tensor = self.library.from_numpy(array).to(self.device)
        if self.tuned and array.ndim == 4:
            return tensor.to(memory_format=self.library.channels_last)
        return tensor


def contender(name, threads, device="cpu"):
    """`name` is "torch", "torch-tuned", or one of minidl's backends."""
    if name.startswith("torch"):
        return Torch(name == "torch-tuned", threads, device)
    return Minidl(name, threads)
