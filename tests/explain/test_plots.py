import pytest

from minidl.explain import plots

pytest.importorskip("matplotlib")


def test_learning_curves_without_validation_to_a_path_given_as_text(tmp_path):
    history = [{"epoch": 1, "loss": 2.0, "lr": 0.1}, {"epoch": 2, "loss": 1.0, "lr": 0.1}]
    figure = plots.learning_curves(history, path=str(tmp_path / "new" / "curves.png"))
    assert [list(line.get_ydata()) for axes in figure.axes for line in axes.lines] == [[2, 1]]
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_learning_curves_draw_each_metric():
    history = [{"epoch": 1, "loss": 2.0, "mae": 3.0, "validation_loss": 4.0, "validation_mae": 5.0}]
    figure = plots.learning_curves(history)
    assert [[x.get_ydata()[0] for x in axes.lines] for axes in figure.axes] == [[2, 4], [3, 5]]
    with pytest.raises(ValueError, match="no epochs"):
        plots.learning_curves([])
