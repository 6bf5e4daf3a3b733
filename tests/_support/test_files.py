import errno

import pytest

from minidl._support.files import atomic_write


def test_replaces_the_file_only_at_the_end(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    usual_mode = path.stat().st_mode
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode == usual_mode
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, fault):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(type(fault)), atomic_write(path) as file:
        file.write(b"half")
        raise fault
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_error_names_the_target(tmp_path):
    path = tmp_path / "absent" / "weights"
    with pytest.raises(FileNotFoundError, match=r"weights: No such file"), atomic_write(path):
        pass
