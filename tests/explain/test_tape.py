import gc
import re
import shutil
import subprocess
import threading
import weakref
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.explain import Tape

AWKWARD_NAMES = ['a"] b', "<script>x</script>", "\\N\\", "&lt; #35; *b* `c` $$d$$", "%%{e}%% é"]


def leaf(values=(1.0, 2.0)):
    return minidl.tensor(values, requires_grad=True)


def named_tape():
    tensors = {name: leaf() for name in AWKWARD_NAMES}
    with Tape(tensors) as tape:
        for tensor in tensors.values():
            tensor.exp()
    return tape


def test_holds_the_records_in_order(backend):
    x = leaf()
    with Tape(x=x) as tape:
        (2 * x).exp().sum()
    x.log()
    assert list(map(str, tape)) == ["t0 = Multiply(2, x)", "t1 = Exp(t0)", "t2 = Sum(t1)"]
    assert len(tape) == 3
    assert (tape[-1].name, tape[-1].input_shapes, tape[-1].shape) == ("Sum", [(2,)], ())
    assert [entry.name for entry in tape[:2]] == ["Multiply", "Exp"]


def test_sees_ops_without_gradients_and_does_not_keep_their_results():
    with Tape() as tape, minidl.no_grad():
        result = leaf().exp()
        result.sum()
    array = weakref.ref(result.data)
    del result
    gc.collect()
    assert array() is None
    assert list(map(str, tape)) == ["t0 = Exp(in0)", "t1 = Sum(t0)"]
    assert tape.saved_bytes == 0


def test_a_new_tensor_is_not_taken_for_a_freed_one():
    with Tape() as tape:
        for _ in range(20):
            minidl.ones(2).exp()
    assert [entry.inputs[0].name for entry in tape] == [f"in{i}" for i in range(20)]


def test_nests_and_keeps_to_its_thread():
    x = leaf()
    with Tape() as outer:
        x.exp()
        with Tape() as inner:
            x.log()
            thread = threading.Thread(target=x.sin)
            thread.start()
            thread.join()
        with pytest.raises(RuntimeError, match="already open"), outer:
            pass
        x.cos()
    assert [entry.name for entry in outer] == ["Exp", "Log", "Cos"]
    assert [entry.name for entry in inner] == ["Log"]


def test_prints_the_same_after_backward(backend):
    model = nn.Sequential(nn.Linear(3, 2))
    with Tape(model) as tape:
        loss = model(minidl.ones(4, 3)).sum()  # the user's line
    before = str(tape)
    loss.backward()
    assert str(tape) == before
    row = before.splitlines()[2]
    for part in "Linear(in0, 0.weight, 0.bias)", "(4, 3) (2, 3) (2,)", "(4, 2)", "80 B":
        assert part in row
    assert re.search(r"test_tape.py:\d+  loss = .* # the user's line$", row)


def test_saved_bytes_count_arrays_on_the_op_and_shared_memory_once(backend):
    x = leaf(np.ones((1, 1, 4, 4), "float32"))
    with Tape() as tape:
        y = F.relu(x)
        y * y.transpose(0, 1, 3, 2)
        F.max_pool(y, 2)
        x[0, 0, [0, 1, 1]]
    argmax = tape[3].record.saved[0].data.nbytes
    assert [entry.saved_bytes for entry in tape] == [64, 0, 64, argmax, 24]
    assert tape.saved_bytes == 64 + argmax + 24


def test_names_may_come_late_and_must_be_tensors():
    x = leaf()
    with Tape() as tape:
        y = x.exp()
    tape.name(x=x, y=y)
    assert str(tape[0]) == "y = Exp(x)"
    with pytest.raises(TypeError, match="'x' must be a Tensor"):
        tape.name(x=np.ones(2))
    with pytest.raises(TypeError, match=r"Tape\(x=x\)"):
        Tape(x)


def test_steps_show_where_gradients_add_up(backend):
    x = leaf()
    with Tape(x=x) as tape:
        loss = (x * x + 3 * x).sum()
        steps = list(tape.steps(loss))
    assert len(tape) == 4
    assert [step.name for step in steps] == ["Sum", "Add", "Multiply", "Multiply"]
    assert str(steps[-1]).splitlines()[1:] == [
        "  in   t0  [1, 1]",
        "  out  x   [1, 2]",
        "  sum  x   [4, 5]  (2 gradients added up)",
        "  out  x   [1, 2]",
        "  sum  x   [5, 7]  (3 gradients added up)",
    ]
    assert x.grad.tolist() == [5, 7]


def test_a_finished_run_is_a_backward_pass(backend):
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten())
    x = minidl.randn(2, 1, 6, 6)
    F.cross_entropy(model(x), [0, 1]).backward()
    once = [p.grad.numpy() for p in model.parameters()]
    with Tape(model) as tape:
        loss = F.cross_entropy(model(x), [0, 1])
    assert "0.weight  shape (2, 1, 3, 3), from" in "".join(map(str, tape.steps(loss)))
    for parameter, grad in zip(model.parameters(), once, strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), 2 * grad, rtol=1e-6)
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def test_stopping_early_changes_nothing():
    x = leaf()
    with Tape() as tape:
        loss = (x * x).exp().sum()
    steps = tape.steps(loss)
    next(steps), next(steps)
    assert x.grad is None
    loss.backward()
    np.testing.assert_allclose(x.grad.numpy(), [2 * np.e, 4 * np.e**4], rtol=1e-6)
    with pytest.raises(RuntimeError, match="freed"):
        next(steps)


def test_steps_take_backwards_arguments_and_go_on_beyond_the_tape():
    x = leaf()
    earlier = x * 2
    with Tape() as tape:
        y = -earlier
    steps = list(tape.steps(y, [1, 10], retain_graph=True))
    assert str(steps[-1]).startswith("Multiply, from outside this tape")
    y.backward([1, 10])
    assert x.grad.tolist() == [-4, -40]
    with pytest.raises(RuntimeError, match="not a scalar"):
        tape.steps(y)
    with pytest.raises(ValueError, match="not computed inside"):
        tape.steps(x.sum())


def test_diagrams_have_an_arrow_for_each_input():
    x = leaf()
    with Tape(x=x) as tape:
        (x * 2).sum()
    assert re.findall(r"n\d -> .*", tape.to_dot()) == [
        "n0 -> n2",
        "n1 -> n2 [style=dashed]",
        "n2 -> n3",
    ]
    arrows = re.findall(r"n\d -.*", tape.to_mermaid())
    assert arrows == ["n0 --> n2", "n1 -.-> n2", "n2 --> n3"]


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_as_text():
    dot = named_tape().to_dot().encode()
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, check=True).stdout
    texts = [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert set(AWKWARD_NAMES) <= set(texts)


def test_mermaid_codes_punctuation_in_names():
    labels = re.findall(r'\(\["(.*)<br>', named_tape().to_mermaid())
    assert not set("".join(labels)) & set('"<>&*`$%\\[]{}')
    decoded = [re.sub(r"#(\d+);", lambda m: chr(int(m[1])), label) for label in labels]
    assert decoded == AWKWARD_NAMES


def test_html_holds_names_as_text():
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(named_tape()._repr_html_())
    assert tags == {"img", "div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    for index, name in enumerate(AWKWARD_NAMES):
        assert f"t{index} = Exp({name})" in texts


def test_control_characters_are_spelt_out():
    x = leaf()
    with Tape({"a\n\x1b": x}) as tape:
        x.exp()
    assert r"Exp(a\n\x1b)" in str(tape)


def test_an_empty_tape_prints():
    assert "0 records, 0 B saved" in str(Tape())


def drawn(tape):
    return [node.text for node in ElementTree.fromstring(tape.to_svg()).findall(".//{*}text")]


def test_the_drawing_has_the_values_and_the_gradients_of_the_latest_pass():
    x, w = minidl.tensor(3.0, requires_grad=True), minidl.tensor(4.0, requires_grad=True)
    with Tape(x=x, w=w) as tape:
        product = w * x
        loss = (product + x) ** 2
    assert {"value 3", "value 12", "value 15", "value 225"} <= set(drawn(tape))
    assert not any("grad" in text or "gets" in text for text in drawn(tape))

    loss.backward(retain_graph=True)
    gradients = {"t1 gets 30", "sends x: 30", "sends x: 120", "grad  150", "grad  90"}
    assert gradients <= set(drawn(tape))
    (5 * x).backward()  # not through this tape
    assert gradients <= set(drawn(tape))
    minidl.grad(product, [x])
    assert [text for text in drawn(tape) if re.search("grad|gets|sends", text)] == [
        "grad  4",
        "t0 gets 1",
        "sends x: 4",
    ]


def test_the_drawing_follows_the_steps():
    x = minidl.tensor(2.0, requires_grad=True)
    with Tape(x=x) as tape:
        loss = 3 * (x * x)
    steps = tape.steps(loss)
    next(steps)
    assert "sends t0: 3" in drawn(tape) and "t0 gets 3" not in drawn(tape)
    list(steps)
    assert {"t0 gets 3", "grad  12"} <= set(drawn(tape))


def test_the_drawing_of_a_large_tape_has_ranges_and_a_limit():
    x = minidl.arange(100.0)
    with Tape() as tape:
        for _ in range(70):
            x = x + 1
    assert {"value from 60 to 159", "10 more records"} <= set(drawn(tape))
    assert "value from 61 to 160" not in drawn(tape)


def test_the_drawing_holds_names_as_text():
    assert set(AWKWARD_NAMES) <= set(drawn(named_tape()))
    assert drawn(Tape()) == []
