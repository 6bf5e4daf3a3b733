"""minidl, PyTorch and ONNX Runtime behind the same few calls. Each imports only itself."""

import tempfile

import numpy as np
from networks import build


class Minidl:
    def __init__(self, backend, threads, is_compiled=False):
        import minidl

        minidl.set_backend(backend)
        minidl.set_num_threads(threads)
        self.library, self.functional = minidl, minidl.nn.functional
        self.is_compiled = is_compiled
        self.synchronize = minidl.get_backend().synchronize

    def model(self, layers):
        model = build(layers, self.library)
        return self.library.compile(model) if self.is_compiled else model

    def optimizer(self, name, model):
        return getattr(self.library.optim, name)(model.parameters())

    def schedule(self, *arguments, **options):
        return self.library.optim.OneCycleLR(*arguments, **options)

    def tensor(self, array, is_loaded=True):
        if not is_loaded or array.ndim < 4 or self.library.get_backend().device != "cpu":
            return self.library.tensor(array)
        # Channels last in memory, as a DataLoader leaves them.
        return self.library.tensor(np.moveaxis(array, 1, -1)).transpose(0, 3, 1, 2)


class Torch:
    """With `tuned`, channels-last memory, the fused optimiser, and cuDNN's search for kernels."""

    def __init__(self, tuned, threads, device, is_compiled=False):
        import torch

        torch.set_num_threads(threads)
        torch.backends.cudnn.allow_tf32 = False  # the same precision as ours
        torch.backends.cudnn.benchmark = tuned
        self.library, self.functional = torch, torch.nn.functional
        self.tuned, self.device, self.is_compiled = tuned, device, is_compiled
        self.synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None

    def model(self, layers):
        model = build(layers, self.library).to(self.device)
        model = model.to(memory_format=self.library.channels_last) if self.tuned else model
        if self.is_compiled:
            self.library.compiler.reset()  # or it gives up after eight networks of one class
        return self.library.compile(model) if self.is_compiled else model

    def optimizer(self, name, model):
        return getattr(self.library.optim, name)(model.parameters(), fused=self.tuned or None)

    def schedule(self, *arguments, **options):
        return self.library.optim.lr_scheduler.OneCycleLR(*arguments, **options)

    def tensor(self, array, is_loaded=True):
        tensor = self.library.from_numpy(array).to(self.device)
        if self.tuned and array.ndim == 4:
            return tensor.to(memory_format=self.library.channels_last)
        return tensor


class OnnxRuntime(Minidl):
    """Inference on minidl's export of the model."""

    def __init__(self, threads):
        super().__init__("numpy", threads)
        self.threads = threads

    def inference(self, model, x):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        with tempfile.TemporaryDirectory() as folder:
            self.library.export.to_onnx(model, x, f"{folder}/model.onnx")
            session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        inputs = {"input": x.numpy()}
        return lambda: session.run(None, inputs)


def contender(name, threads, device="cpu"):
    """`name` is "onnxruntime", or "torch" or a backend with perhaps "-tuned" or "-compiled"."""
    name, _, variant = name.partition("-")
    if name == "onnxruntime":
        return OnnxRuntime(threads)
    if name == "torch":
        return Torch(bool(variant), threads, device, is_compiled=variant == "compiled")
    return Minidl(name, threads, is_compiled=variant == "compiled")
