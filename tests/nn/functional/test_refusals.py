"""Bad geometry is refused before any op runs, with the shapes in the message."""

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.core.observers import Observer
from minidl.nn import functional as F

X = minidl.ones(2, 3, 5, 6, device="cpu")
W = minidl.ones(4, 3, 2, 2, device="cpu")
BACK = W.swapaxes(0, 1)
NHWC = X.transpose(0, 2, 3, 1)
BYTES = X.astype("uint8")
COLS = minidl.ones(2, 12, 20, device="cpu")
DOT = minidl.ones(1, 1, 1, device="cpu")
HUGE = 10**9


class NoOps(Observer):
    def on_forward(self, record, inputs, result):
        pytest.fail(f"{record.name} ran before the refusal")


def assert_refused(error, call, fragments):
    with NoOps(), pytest.raises(error) as caught:
        call()
    for fragment in fragments:
        assert fragment in str(caught.value)


BAD_VALUES = [
    (lambda: F.max_pool(X, 0), "kernel_size", "at least 1", "(2, 3, 5, 6)"),
    (lambda: F.max_pool(X, 2, 0), "stride", "at least 1"),
    (lambda: F.max_pool(X, (2, 2, 2)), "2 axes", "(2, 2, 2)"),
    (lambda: F.max_pool(X, (6, 2)), "no window fits", "(6, 2)", "(2, 3, 5, 6)"),
    (lambda: F.max_pool(X, 2, 2, "valid", ceil_mode=True), "valid", "ceil_mode"),
    (lambda: F.max_pool(DOT, 2, 1, 2), "padding ((2, 2),)", "kernel (2,)"),
    (lambda: F.avg_pool(DOT, 2, 1, [(0, 2)]), "only padding"),
    (lambda: F.avg_pool(DOT, 2, 1, 2, dilation=2), "only padding"),  # the middle window
    (lambda: F.avg_pool(X, 2, divisor_override=0), "divisor_override"),
    (lambda: F.avg_pool(X, 2, data_format="HWC"), "NHWC", "'HWC'"),
    (lambda: F.avg_pool(np.ones((5, 6)), 2), "(N, C, H, W)", "(5, 6)"),
    (lambda: F.avg_pool(np.ones((1,) * 6), 1), "(1, 1, 1, 1, 1, 1)"),
    (lambda: F.global_max_pool(np.ones((2, 3, 0))), "empty", "(2, 3, 0)"),
    (lambda: F.adaptive_avg_pool(X, (2, 0)), "output_size", "(2, 0)"),
    (lambda: F.im2col(X, 2, dilation=-1), "dilation", "-1"),
    (lambda: F.im2col(X, 2, padding=-1), "padding", "-1"),
    (lambda: F.im2col(X, 2, padding="full"), "same", "'full'"),
    (lambda: F.im2col(X, 2, padding=(1, 2, 3)), "(1, 2, 3)"),
    (lambda: F.im2col(X, 2, padding=[(1, 2, 3), 1]), "(before, after)", "(1, 2, 3)"),
    (lambda: F.im2col(BYTES, 2, pad_value=-1), "-1", "uint8"),
    (lambda: F.im2col(BYTES, 2, pad_value=0.5), "0.5", "uint8"),
    (lambda: minidl.pad(BYTES, 1, constant_values=np.nan), "nan", "uint8"),
    (lambda: F.col2im(COLS, (5, 7), 2), "24 columns", "(2, 12, 20)"),
    (lambda: F.col2im(COLS, (5, 9), (1, 5)), "5 elements", "(2, 12, 20)"),
    (lambda: F.col2im(COLS, 21, 2), "output_size=(21,)"),
    (lambda: F.batch_norm(X, None, None, training=True, eps=-1), "eps", "-1"),
    (lambda: F.layer_norm(X, 6, eps=np.nan), "eps", "nan"),
    (lambda: F.col2im(X, (5, 6), 2), "three axes", "(2, 3, 5, 6)"),
    (lambda: F.conv(X, W, dilation=5), "no window fits", "(6, 6)", "(2, 3, 5, 6)"),
    (lambda: F.conv(NHWC, W), "(2, 5, 6, 3)", "(4, 3, 2, 2)", 'data_format="NHWC"'),
    (lambda: F.conv(X, W, data_format="NHWC"), 'data_format="NCHW"'),
    (lambda: F.conv(X, W, groups=3), "3 groups", "(4, 3, 2, 2)", "(2, 3, 5, 6)"),
    (lambda: F.conv(X, W, groups=2), "6 channels", "(2, 3, 5, 6)"),
    (lambda: F.conv(X, W, groups=0), "groups"),
    (lambda: F.conv(X, W, np.ones(3)), "(4,)", "(3,)"),
    (lambda: F.conv(X, np.ones((4, 3, 2))), "(2, 3, 5, 6)", "(4, 3, 2)"),
    (lambda: F.conv(X, np.ones((4, 3, 0, 2))), "(4, 3, 0, 2)"),
    (lambda: F.conv_transpose(X, W), "4 channels", "(2, 3, 5, 6)"),
    (lambda: F.conv_transpose(X, BACK, padding=3), "crops", "(0, 1)"),
    (lambda: F.conv_transpose(X, BACK, None, 2, 0, 2), "output_padding (2, 2)"),
    (lambda: F.conv_transpose(X, BACK, None, 2, "same", 1), "output_padding"),
    (lambda: F.linear(X, np.ones((4, 5))), "(4, 5)", "(2, 3, 5, 6)"),
    (lambda: F.interpolate(X), "size or scale_factor"),
    (lambda: F.interpolate(X, 2, 2), "size or scale_factor"),
    (lambda: F.interpolate(X, scale_factor=0.1), "(5, 6)", "(0, 0)"),
    (lambda: F.interpolate(X, scale_factor=np.nan), "scale_factor", "nan"),
    (lambda: F.interpolate(X, 2, mode="lanczos"), "'lanczos'"),
    (lambda: F.interpolate(X, 2, align_corners=True), "align_corners"),
    (lambda: nn.Conv2D(3, 4, 2, groups=2), "groups=2", "in_channels=3"),
    (lambda: nn.Conv1D(3, 4, 2)(X), "Conv1D", "(N, C, L)", "(2, 3, 5, 6)"),
    (lambda: nn.Conv2D(3, 4, 2).output_shape(NHWC.shape), 'data_format="NHWC"'),
    (lambda: nn.MaxPool2D(7).output_shape(X.shape), "MaxPool2D", "(7, 7)", "(5, 6)"),
    (lambda: nn.MaxPool2D(2).output_shape((-1, 3, 5, 6)), "(-1, 3, 5, 6)"),
    (lambda: nn.AvgPool2D(2, padding="Valid", ceil_mode=True), "ceil_mode"),
    (lambda: nn.UpSampling2D((2, 0)), "size", "(2, 0)"),
]

BAD_TYPES = [
    (lambda: F.max_pool(X, 2.0), "kernel_size", "2.0"),
    (lambda: F.max_pool(X, 2, True), "stride", "True"),
    (lambda: F.max_pool(X, 2, padding=None), "padding", "None"),
    (lambda: F.max_pool(np.ones((1, 1, 2), bool), 2), "bool"),
    (lambda: F.im2col(X, 2, pad_value=None), "pad_value", "None"),
    (lambda: F.conv(BYTES, BYTES), "needs floats", "uint8"),
    (lambda: F.conv(BYTES, W), "uint8", 'astype("float32")'),
    (lambda: F.interpolate(BYTES, 2, mode="linear"), "uint8", "astype"),
    (lambda: nn.UpSampling2D(1.5), "size", "1.5"),
    (lambda: nn.UpSampling2D().output_shape((None, 3, 5, 6)), "(None, 3, 5, 6)"),
]

ABSURD = [
    lambda: F.im2col(X, 2, padding=HUGE),
    lambda: F.im2col(X, 2000, padding=2000),
    lambda: F.col2im(DOT, (HUGE, HUGE), 1, HUGE),
    lambda: F.conv(X, W, padding=HUGE),
    lambda: F.conv(X, W, padding="same", dilation=HUGE),
    lambda: F.conv(X, W, stride=2**64),
    lambda: F.conv_transpose(X, BACK, stride=HUGE),
    lambda: F.max_pool(DOT, HUGE, 1, HUGE - 1),
    lambda: F.max_pool(DOT, HUGE, ceil_mode=True),
    lambda: F.avg_pool(X, 10**4, padding="same"),
    lambda: F.avg_pool(X, 2, divisor_override=10**30),
    lambda: F.adaptive_avg_pool(X, 10**6),
    lambda: F.adaptive_max_pool(DOT, HUGE),
    lambda: F.interpolate(DOT, HUGE, mode="linear"),
    lambda: F.interpolate(DOT, scale_factor=10**7),
    lambda: F.interpolate(X, scale_factor=1e308),
    lambda: nn.UpSampling2D(10**6)(X),
]


@pytest.mark.parametrize("row", BAD_VALUES, ids=lambda row: row[1])
def test_bad_values(row):
    assert_refused(ValueError, row[0], row[1:])


@pytest.mark.parametrize("row", BAD_TYPES, ids=lambda row: row[1])
def test_bad_types(row):
    assert_refused(TypeError, row[0], row[1:])


@pytest.mark.parametrize("lookalike", [1.0, True, (1.0, 1.0), (1, True), np.float64(1)])
@pytest.mark.parametrize(
    "call",
    [
        lambda ones: F.conv(X, W, stride=ones),
        lambda ones: F.conv(X, W, padding=(ones, ones)),
        lambda ones: F.max_pool(X, ones),
        lambda ones: F.interpolate(X, ones),
    ],
)
def test_an_earlier_valid_call_does_not_let_an_equal_invalid_one_pass(call, lookalike):
    call((1, 1) if isinstance(lookalike, tuple) else 1)
    with pytest.raises(TypeError):
        call(lookalike)


@pytest.mark.parametrize("call", ABSURD)
def test_absurd_sizes(call):
    with NoOps(), pytest.raises(ValueError, match=r"too large|at most|up to"):
        call()


def test_output_shape_is_arithmetic_at_any_size():
    shape = (HUGE, 3, HUGE, HUGE)
    assert nn.MaxPool2D(3, 1, 1).output_shape(shape) == shape
    assert nn.Conv2D(3, 3, 3, padding="same").output_shape(shape) == shape
