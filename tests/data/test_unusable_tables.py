import pytest

from minidl.data import load

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize("text", ["", "file,label\n", "file\n0.png\n1.png\n", "0.png,\n1.png,\n"])
def test_a_table_without_labels_beside_the_images_is_named(text, tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(2):
        Image.new("L", (4, 4)).save(tmp_path / "images" / f"{index}.png")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.warns(UserWarning, match="labels.csv has no rows of an image's name and its label"):
        load(tmp_path)
