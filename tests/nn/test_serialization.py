"""`save` and `load`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minidl
from minidl.nn.serialization import load_with_metadata


def test_values_dtypes_and_order_come_back(tmp_path):
    grid = np.arange(6).reshape(2, 3)
    arrays = {name: grid.astype(name) for name in ["uint8", "int64", "bool", "float16", "float64"]}
    arrays |= {"turned": grid.T, "größe": np.array(2.5), "empty": np.zeros((0, 3))}
    minidl.save(arrays | {"turned": minidl.tensor(grid).T}, tmp_path / "w", {"note": "hello"})
    loaded, metadata = load_with_metadata(str(tmp_path / "w"))
    assert list(loaded) == list(arrays) and metadata == {"note": "hello"}
    for name, array in arrays.items():
        assert_array_equal(loaded[name].numpy(), array, strict=True)
    loaded["int64"] += 1  # the arrays are writable


def test_a_model_without_weights(tmp_path):
    minidl.save(minidl.nn.ReLU().state_dict(), tmp_path / "w")
    assert minidl.load(tmp_path / "w") == {}


def test_bfloat16_is_widened(tmp_path):
    header = b'{"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}'
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x00\xc0")
    assert_array_equal(minidl.load(tmp_path / "w")["w"].numpy(), np.float32([1.5, -2]), strict=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [(minidl.nn.ReLU(), "state_dict"), ({"a": {"b": {1}}}, "'a.b'"), ({3: [1j]}, "'3.0'")],
)
def test_a_failed_save_keeps_the_old_file(tmp_path, content, words):
    minidl.save({"old": [1.0]}, tmp_path / "w")
    with pytest.raises(TypeError, match=words):
        minidl.save(content, tmp_path / "w")
    assert list(minidl.load(tmp_path / "w")) == ["old"] and len(list(tmp_path.iterdir())) == 1


def test_other_files_are_refused_by_name(tmp_path):
    minidl.save({"w": np.ones(9)}, path := tmp_path / "weights")
    cases = [(path.read_bytes()[:-1], "whole"), (b"", "whole"), (pickle.dumps({}), "pickle")]
    for content, words in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"weights.*{words}"):
            minidl.load(path)
    with pytest.raises(FileNotFoundError):
        minidl.load(tmp_path / "missing")


def test_nested_values_come_back_as_they_were(tmp_path):
    plain = {"epoch": 3, "lr": 0.1, 7: (None, "tensor", [True, -np.inf]), "tensor": {}, "n": 2**70}
    minidl.save({**plain, "a.b": np.ones(2), "a": {"b": minidl.zeros(())}}, tmp_path / "state")
    loaded = minidl.load(tmp_path / "state")
    assert (loaded.pop("a.b").tolist(), loaded.pop("a")["b"].tolist()) == ([1, 1], 0)
    assert repr(loaded) == repr(plain)


def test_a_hand_written_loop_goes_on_from_one_file(tmp_path):
    def build():
        model = minidl.nn.Linear(3, 2)
        optimizer = minidl.optim.Adam(model.parameters())
        schedule = minidl.optim.OneCycleLR(optimizer, 0.1, 10)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(minidl.randn(4, 3)).sin().sum().backward()
            optimizer.step()
            schedule.step()
        return model.weight.tolist()

    first, second = build(), build()
    train(**first)
    state = {name: part.state_dict() for name, part in first.items()}
    minidl.save(state | {"random": minidl.get_rng_state()}, tmp_path / "state")
    expected, loaded = train(**first), minidl.load(tmp_path / "state")
    for name, part in second.items():
        part.load_state_dict(loaded[name])
    minidl.set_rng_state(loaded["random"])
    assert train(**second) == expected


def test_an_object_is_refused_by_its_place(tmp_path):
    with pytest.raises(TypeError, match=r"'nets\.0', a ReLU\. Pass its state_dict"):
        minidl.save({"nets": [minidl.nn.ReLU()]}, tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_equal_content_gives_equal_files(tmp_path):
    metadata = {name: f'é"\n\x01\x7f{name}' for name in "abcdefgh"}
    for name in "ab":
        minidl.save({"кот": np.ones(3)}, tmp_path / name, metadata)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert minidl.serialization.load_with_metadata(tmp_path / "a")[1] == metadata
