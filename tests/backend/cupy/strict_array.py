"""A stand-in for `cupy.ndarray` that holds a NumPy array, and refuses what CuPy refuses.

It also copies CuPy where that is laxer than NumPy: indices wrap, and reductions give 0-d arrays.
"""

import collections
import operator
import types

import numpy as np

import minidl

# "to_host" and "wait" make the host wait for the GPU. "to_device" and "launch" do not.
traffic = collections.Counter()
calls = collections.Counter()  # of CuPy's functions that start a kernel, by name

# The keyword arguments that CuPy has, for each method that the double has.
METHODS = {
    **dict.fromkeys(["all", "any", "max", "min", "argmax", "argmin"], "axis keepdims"),
    **dict.fromkeys(["sum", "mean", "prod"], "axis dtype keepdims"),
    **dict.fromkeys(["var", "std"], "axis dtype ddof keepdims"),
    **dict.fromkeys(["reshape", "transpose", "swapaxes", "fill"], ""),
    **dict.fromkeys(["copy", "ravel", "flatten"], "order"),
    **dict.fromkeys(["squeeze", "repeat"], "axis"),
    **dict.fromkeys(["cumsum", "cumprod"], "axis dtype"),
    "astype": "dtype order copy",
    "clip": "min max out",
    "view": "dtype",
}
FUNCTIONS = {}  # the double's module-level functions, which NumPy's hand their work to


class ndarray:
    """Not a subclass of NumPy's array, so nothing can treat it as one by accident."""

    __slots__ = ("__weakref__", "base", "memory")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, memory, base=None):
        self.memory, self.base = memory, base

    @property
    def __cuda_array_interface__(self):
        return {"shape": self.shape, "typestr": self.dtype.str, "version": 3}

    @property
    def flags(self):
        flags = self.memory.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.memory.ctypes.data)

    @property
    def T(self):
        return self.transpose()

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __deepcopy__(self, _):
        return self.copy()

    def get(self):
        traffic["to_host"] += 1
        return np.array(self.memory, order="C")

    def set(self, array):
        assert (array.shape, array.dtype) == (self.shape, self.dtype) and array.flags.c_contiguous
        traffic["to_device"] += 1
        self.memory[...] = array

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or ufunc.__name__ not in FUNCTIONS:
            return NotImplemented
        if "out" in options:
            (options["out"],) = options["out"]
        return FUNCTIONS[ufunc.__name__](*inputs, **options)

    def __array_function__(self, function, _, args, options):
        if function.__name__ not in FUNCTIONS:
            return NotImplemented
        return FUNCTIONS[function.__name__](*args, **options)

    def __getitem__(self, key):
        return wrapped(self.memory[_host_key(key, self.shape)], self)

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple | np.ndarray) and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        calls["setitem"] += 1
        key = _host_key(key, self.shape)
        if isinstance(value, ndarray):
            target, value = self.memory[key], value.memory
            is_itself = target.__array_interface__ == value.__array_interface__  # x[...] += y
            if np.shares_memory(target, value) and not is_itself:
                raise RuntimeError("CuPy's copy between overlapping arrays is undefined")
        self.memory[key] = value

    def argsort(self):
        return ndarray(self.memory.argsort(kind="stable"))

    def take(self, indices, axis=None):
        return wrapped(self.memory.take(_index_array(indices), axis, mode="wrap"))


def wrapped(result, *inputs):
    """NumPy's `result` as the double's, with the `base` that CuPy gives a view of an input."""
    if isinstance(result, tuple | list):
        return tuple(wrapped(part, *inputs) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    for source in inputs:
        if isinstance(source, ndarray):
            if result is source.memory:
                return source
            if _owner(result) is _owner(source.memory):
                return ndarray(result, source if source.base is None else source.base)
    return ndarray(result)


def _owner(array):
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def operand(value):
    """What NumPy computes with. Host arrays are refused."""
    if isinstance(value, ndarray):
        return value.memory
    if isinstance(value, np.ndarray | minidl.Tensor):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def strict(function, keywords):
    """`function` for the double's arrays, with no keyword argument but those in `keywords`."""

    def call(*args, **options):
        if unknown := options.keys() - set(keywords.split()):
            raise TypeError(f"{function.__name__}: CuPy has no argument {unknown}")
        plain = {name: operand(value) for name, value in options.items()}
        with np.errstate(all="ignore"):  # a GPU does not warn
            result = function(*map(operand, args), **plain)
        made = wrapped(result, *args, *options.values())
        is_view = isinstance(made, ndarray) and (
            made.base is not None or any(made is x for x in args)
        )
        if isinstance(made, ndarray) and (not is_view or "out" in options):
            calls[function.__name__] += 1
        return made

    return call


def ufunc(function):
    """An elementwise function. CuPy's results are in row-major order, whatever the inputs' is."""

    compute = strict(function, "out order")

    def call(*args, out=None):
        if not all(isinstance(x, ndarray | np.generic | int | float) for x in args):
            raise TypeError(f"Unsupported type among {[type(x) for x in args]}")
        return compute(*args, order="C") if out is None else compute(*args, out=out)

    return call


def _index_array(indices):
    if isinstance(indices, ndarray):
        return indices.memory
    traffic["to_device"] += 1
    return np.asarray(indices)


def _host_key(key, shape):
    """`key` for NumPy. Integer arrays wrap around, and a mask makes the host wait for its count."""
    key = key if isinstance(key, tuple) else (key,)
    key = [_index_array(x) if isinstance(x, ndarray | np.ndarray | list) else x for x in key]
    masks = [isinstance(x, bool | np.bool_ | np.ndarray) and np.result_type(x) == "?" for x in key]
    widths = [
        np.ndim(x) if is_mask else int(x is not None and x is not Ellipsis)
        for x, is_mask in zip(key, masks, strict=True)
    ]
    traffic["wait"] += sum(masks)
    axis = 0
    for place, part in enumerate(key):
        is_integers = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
        if is_integers and sum(widths) <= len(shape) and shape[axis]:
            key[place] = np.asarray(part.astype(np.int64) % shape[axis])
        axis += len(shape) - sum(widths) if part is Ellipsis else widths[place]
    # With an Ellipsis, NumPy too gives a 0-d view for one element, and not a scalar.
    return tuple(key) if any(part is Ellipsis for part in key) else (*key, ...)


def _operator(function, is_reflected=False, is_in_place=False):
    def method(self, other):
        if getattr(other, "__array_priority__", 0) > self.__array_priority__:
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        return function(*operands, out=self if is_in_place else None)

    return method


def _on_host(function):
    return lambda self, *args: function(self.get(), *args)


for _name in ["shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"]:
    setattr(ndarray, _name, property(operator.attrgetter(f"memory.{_name}")))
for _name, _keywords in METHODS.items():
    setattr(ndarray, _name, strict(getattr(np.ndarray, _name), _keywords))
for _name in ["item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__repr__"]:
    setattr(ndarray, _name, _on_host(getattr(np.ndarray, _name)))
for _name, _function in {"neg": np.negative, "abs": np.abs, "invert": np.invert}.items():
    setattr(ndarray, f"__{_name}__", ufunc(_function))
for _name, _function in {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}.items():
    setattr(ndarray, f"__{_name}__", _operator(ufunc(_function)))
for _name, _function in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "divmod": np.divmod, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "matmul": np.matmul},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}.items():
    setattr(ndarray, f"__{_name}__", _operator(ufunc(_function)))
    if _name != "matmul":
        setattr(ndarray, f"__r{_name}__", _operator(ufunc(_function), is_reflected=True))
    if _name not in ("matmul", "divmod"):
        setattr(ndarray, f"__i{_name}__", _operator(ufunc(_function), is_in_place=True))
