"""Solution 4: how much of the image one value sees."""


def receptive_field(layers: list[tuple[int, int]]) -> int:
    """The side, in pixels, of the square on which one value of the last layer depends.

    `layers` has each layer's `(kernel, stride)`, from the image onwards. A pool is a layer too.
    """
    side, jump = 1, 1  # `jump` is the distance, in pixels, between neighbouring values
    for kernel, stride in layers:
        side += (kernel - 1) * jump
        jump *= stride
    return side
