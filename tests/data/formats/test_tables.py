import gzip

import numpy as np
import pytest

from minidl.data.sources import load

PIXELS = [f"pixel{i}" for i in range(784)]


def text_of(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def load_text(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(path, **options)[0]


@pytest.fixture
def table(digits):
    """Kaggle's form: a header, then the label and the pixels of each digit."""
    rows = np.column_stack([digits.labels, digits.images.reshape(20, 784)]).tolist()
    return [["label", *PIXELS], *rows]


def as_fractions(table):
    return [table[0], *([row[0], *(f"{v / 255:.4f}" for v in row[1:])] for row in table[1:])]


FORMS = {
    "header and label": text_of,
    "no header": lambda t: text_of(t[1:]),
    "label last": lambda t: text_of(row[1:] + row[:1] for row in t),
    "label under another name": lambda t: text_of([["Ziffer", *PIXELS], *t[1:]]),
    "columns reversed": lambda t: text_of(row[::-1] for row in t),
    "numbered header": lambda t: text_of([range(785), *t[1:]]),
    "label and numbered header": lambda t: text_of([["label", *range(784)], *t[1:]]),
    "pandas index": lambda t: text_of([i or "", *row] for i, row in enumerate(t)),
    "notes column": lambda t: text_of([*row, "note"] for row in t),
    "semicolons": lambda t: "sep=;\r\n" + text_of(t, ";", ";\r\n"),
    "tabs in UTF-16": lambda t: text_of(t, "\t").encode("utf-16"),
    "spaces": lambda t: text_of(t[1:], "  ", " \r"),
    "byte-order mark": lambda t: text_of(t[1:]).encode("utf-8-sig"),
    "title": lambda t: ("Données, 2024\n\n" + text_of(t, end="\n,,,\n")).encode("cp1252"),
    "quotes": lambda t: text_of(([f'"{cell}"' for cell in row] for row in t), ", "),
    "savetxt": lambda t: text_of([f"{cell:.18e}" for cell in row] for row in t[1:]),
    "fractions": lambda t: text_of(as_fractions(t)),
    "decimal commas": lambda t: text_of(as_fractions(t), ";").replace(".", ","),
    "joined files": lambda t: text_of(t[:9] + t[:1] + t[9:]),
    "gzip": lambda t: gzip.compress(text_of(t).encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, table, digits, assert_same, form):
    assert_same(load_text(tmp_path, FORMS[form](table)), digits)


@pytest.mark.parametrize("first_row", [0, 1])
def test_no_labels(tmp_path, table, digits, first_row):
    data = load_text(tmp_path, text_of(row[1:] for row in table[first_row:]))
    assert data.labels is None
    assert np.array_equal(data.images, digits.images)


def test_kaggle_folder(tmp_path, table, digits, assert_same):
    (tmp_path / "train.csv").write_text(text_of(table))
    (tmp_path / "test.csv").write_text(text_of(row[1:] for row in table[:6]))
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n2,0\n")
    train, test = load(tmp_path)
    assert_same(train, digits)
    assert (len(test), test.labels) == (5, None)


def test_text_labels_are_numbered_alike_in_both_parts(tmp_path):
    (tmp_path / "pets_train.csv").write_text("dog,1,2,3,4\ncat,5,6,7,8\n")
    (tmp_path / "pets_test.csv").write_text("dog,1,2,3,4\n")
    train, test = load(tmp_path)
    assert train.class_names == test.class_names == ("cat", "dog")
    assert (train.labels.tolist(), test.labels.tolist()) == ([1, 0], [1])
    (tmp_path / "pets_test.csv").write_text("eel,1,2,3,4\n")
    with pytest.raises(ValueError, match="'eel' is not in the training part"):
        load(tmp_path)


def test_labels_keep_their_rows_across_blocks(tmp_path):
    rows = [[i, i % 256, 0, 0, 9] for i in range(1200)]
    rows[700].append("")  # sends one block through the careful parser
    data = load_text(tmp_path, text_of(rows))
    assert data.labels.tolist() == list(range(1200))
    assert (data.images[:, 0, 0] == data.labels % 256).all()


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (5, "x", "line 4, column 6: 'x'"),
        (5, "256", "line 4, column 6: '256'"),
        (5, "-1", "line 4, column 6: '-1'"),
        (5, "nan", "line 4, column 6: 'nan'"),
        (5, "", "line 4, column 6: ''"),
        (5, "1,2", "line 4 has 786 columns, expected 785"),
        (784, "", "line 4 has 784 columns, expected 785"),
        (0, "", "line 4 has no label"),
        (0, "-1", "line 4: the label '-1'"),
        (0, "2.5", "line 4: the label '2.5'"),
        (0, "seven", "line 4: the label 'seven'"),
    ],
)
def test_damage_is_refused_with_file_and_line(tmp_path, table, column, cell, message):
    table[3][column] = cell
    with pytest.raises(ValueError, match=f"table.csv: {message}"):
        load_text(tmp_path, text_of(table))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n\n", "no rows of pixels"),
        ("label,a,b,c,d\n", "no rows of pixels"),
        ("<html>Not found</html>", "no rows of pixels"),
        ("0,9,9,0,1\n0,9,0,9,2\n", "labels may be in the last"),
        ("label,a,b,c,d\n1,7,9,9,9,9\n", "line 1 names 5 columns, but rows have 6"),
        ("label,class,a,b,c,d\n1,1,9,9,9,9\n", "could be any of 'label', 'class'"),
        ("cat,1,1,1,1\ncat,1,1,1,1\nCat,1,1,1,1\n", "line 3: the label 'Cat'"),
    ],
)
def test_empty_and_ambiguous_tables(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, content)


def test_images_that_are_not_square_need_their_shape(tmp_path):
    content = "7,1,2,3,4,5,6\n"
    with pytest.raises(ValueError, match="shape="):
        load_text(tmp_path, content)
    data = load_text(tmp_path, content, shape=(1, 2, 3))
    assert (data.images.tolist(), data.labels.tolist()) == ([[[1, 2, 3], [4, 5, 6]]], [7])


def test_the_limit_counts_unpacked_bytes(tmp_path):
    with pytest.raises(ValueError, match="size limit"):
        load_text(tmp_path, gzip.compress(b"1,1,1,1,1\n" * 10_000), max_bytes=50_000)
