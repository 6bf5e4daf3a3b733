"""`retain_grad` and `register_hook`."""

import copy

import pytest

import minidl


def leaf(data):
    return minidl.tensor(data, requires_grad=True)


def test_a_retained_gradient_is_the_whole_one_and_accumulates():
    x = leaf([1.0, 2.0])
    y, other = x * 3, x * 5
    y.retain_grad()
    y.retain_grad()
    x.retain_grad()
    loss = (y * y + y + other).sum()
    minidl.grad(loss, [x], retain_graph=True)
    assert y.grad is None
    loss.backward(retain_graph=True)
    assert (y.grad.tolist(), x.grad.tolist(), other.grad) == ([7, 13], [26, 44], None)
    loss.backward()
    assert y.grad.tolist() == [14, 26]


def test_hooks_run_once_in_order_and_their_result_flows_on():
    x, seen = leaf(2.0), []
    y = x * 3
    y.register_hook(lambda grad: seen.append(grad.item()))
    y.register_hook(lambda grad: grad + 1)
    y.register_hook(lambda grad: grad * 10)
    loss = y * y + y
    del y  # the record keeps the hooks
    loss.backward()
    assert seen == [13] and x.grad.item() == 420


def test_a_leafs_hook_lasts_until_it_is_removed_and_is_not_copied():
    x = leaf(1.0)
    with x.register_hook(lambda grad: -grad):
        twin = copy.deepcopy(x)
        (x * 2 + x + twin).backward()
        assert minidl.grad(x * 4, [x])[0].item() == -4
    assert (x.grad.item(), twin.grad.item()) == (-3, 1)
    assert minidl.grad(x * 4, [x])[0].item() == 4


def test_a_hook_that_writes_changes_only_its_own_gradient():
    def halve(grad):
        grad *= 0.5

    a, b = leaf(1.0), leaf(1.0)
    a.register_hook(halve)
    (a + b).backward()
    assert (a.grad.item(), b.grad.item()) == (0.5, 1)


def test_a_hook_is_part_of_a_second_derivative():
    x = leaf(2.0)
    y = x * 1
    with y.register_hook(lambda grad: grad * x):
        (first,) = minidl.grad(y * y, [x], create_graph=True)
    assert (first.item(), minidl.grad(first, [x])[0].item()) == (8, 8)


def test_stepping_calls_hooks_and_retains():
    x = leaf(2.0)
    with minidl.Tape() as tape:
        y = x * 3
        loss = y * y
    y.retain_grad()
    y.register_hook(lambda grad: grad / 2)
    assert [step.grad.item() for step in tape.steps(loss)] == [1, 6]
    assert (y.grad.item(), x.grad.item()) == (6, 18)


def test_mistakes_are_named():
    for call in (minidl.ones(1).retain_grad, lambda: minidl.ones(1).register_hook(print)):
        with pytest.raises(RuntimeError, match="requires_grad=False"):
            call()
    x = leaf([1.0, 2.0])
    with pytest.raises(TypeError, match="function"):
        x.register_hook(3)
    for hook, words in [(lambda grad: grad[:1], r"shape \(1,\)"), (lambda g: g.numpy(), "ndarray")]:
        with x.register_hook(hook), pytest.raises(TypeError, match=words):
            x.sum().backward()
    assert x.grad is None and (x * 2).requires_grad
