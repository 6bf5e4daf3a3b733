"""The pages in headless Chromium. Every test also fails on a console error or a request."""

import shutil

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.explain import pages
from minidl.nn import functional as F

playwright = pytest.importorskip("playwright.sync_api")

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def window():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)
        yield browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)


@pytest.fixture
def show(window, tmp_path):
    tab = window.new_page()
    tab.set_default_timeout(10_000)
    complaints, requests, path = [], [], tmp_path / "page.html"
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(str(error)))
    tab.on("request", lambda request: requests.append(request.url))

    def show(page):
        page.save(path)
        tab.goto(path.as_uri())
        return tab

    yield show
    tab.close()
    assert complaints == []
    assert requests == [path.as_uri()]


def choose(tab, **settings):
    for name, label in settings.items():
        tab.get_by_role("radiogroup", name=name).get_by_label(str(label), exact=True).check()


def cell(tab, name, index):
    return tab.locator(f'td[data-name="{name}"][data-index="{index}"]').first


def shown(tab, name, mark="", part=".pictures"):
    texts = tab.locator(f'{part} td[data-name="{name}"]{mark}').all_text_contents()
    return [float(text.replace("−", "-")) for text in texts if text]  # noqa: RUF001


def readout(tab):
    return tab.get_by_role("status").inner_text().replace("−", "-")  # noqa: RUF001


def flat(x):
    return x.numpy().ravel().tolist()


def leaf(values):
    return minidl.tensor(values, "float64", requires_grad=True)


def test_pointing_at_an_output_shows_its_window_column_and_row(show, rng):
    x, w = leaf(rng.integers(-9, 9, (1, 2, 4, 6))), leaf(rng.integers(-3, 3, (3, 2, 2, 3)))
    tab = show(pages.conv(x, w, [1, 2, 3]))
    choose(tab, stride=2, padding="same", dilation=2)
    y, cols = F.conv(x, w, [1, 2, 3], 2, "same", 2), F.im2col(x, (2, 3), 2, "same", 2)
    assert shown(tab, "y") == shown(tab, "y", part=".product") == flat(y)
    assert shown(tab, "cols", part=".product") == flat(cols)

    cell(tab, "y", 11).hover()
    assert shown(tab, "x", ".window") == flat(cols[0, :, 5])
    assert shown(tab, "cols", ".window", ".product") == flat(cols[0, :, 5])
    assert shown(tab, "w", ".partner", ".product") == flat(w[1])
    name, working, result = readout(tab).splitlines()[0].split(" = ")
    assert name == "y[1, 1, 2]"
    assert eval(working.replace("·", "*")) == float(result) == y[0, 1, 1, 2].item()


def test_the_keyboard_reaches_settings_and_cells(show):
    tab = show(pages.conv())
    for key in ["Tab", "Tab", "Tab", "ArrowRight"]:  # view, kernel_size, stride
        tab.keyboard.press(key)
    assert "stride=2" in tab.locator(".caption code").inner_text()
    for key in ["Tab"] * 6 + ["ArrowDown", "ArrowRight", "ArrowRight", "ArrowRight"]:
        tab.keyboard.press(key)  # past padding, dilation, x and two filters; then to the edge
    assert readout(tab).startswith("y[0, 1, 2] = ")
    assert tab.locator("td:focus.picked").count() == 1


def test_backward_shows_col2im_adding_overlaps(show):
    x, w = leaf(np.arange(20).reshape(1, 1, 4, 5)), leaf([[[[1, 2], [3, 4]]]])
    tab = show(pages.conv(x, w, padding=0))
    choose(tab, view="Backward")
    F.conv(x, w).backward(np.reshape(shown(tab, "dy"), (1, 1, 3, 4)))
    assert (shown(tab, "dx"), shown(tab, "dw")) == (flat(x.grad), flat(w.grad))
    for index, overlaps in [(0, 1), (2, 2), (7, 4)]:
        cell(tab, "dx", index).hover()
        terms = shown(tab, "dcols", ".window", ".product")
        assert (len(terms), sum(terms)) == (overlaps, flat(x.grad)[index])


def test_a_pool_shows_its_winner_and_its_average(show):
    x = leaf([[[[1, 2, 3], [4, 9, 5], [6, 7, 8]], [[-1, -2, -3], [-4, -5, -6], [-7, -8, -9]]]])
    tab = show(pages.pool(x, kernel_size=2, stride=1, padding=0))
    cell(tab, "y", 7).hover()
    assert shown(tab, "x", ".window") == [-5, -6, -8, -9]
    assert shown(tab, "x", ".winner") == [-5]
    assert "y[1, 1, 1] = x[1, 1, 1] = -5" in readout(tab)

    choose(tab, view="Backward")
    cell(tab, "dx", 4).hover()
    assert shown(tab, "dx", ".picked") == [sum(shown(tab, "dy")[:4])]
    assert shown(tab, "dcols", ".winner", ".product") == shown(tab, "dy")[3::-1]

    choose(tab, view="Forward", mode="average", padding=1)
    assert shown(tab, "y") == flat(F.avg_pool(x, 2, 1, 1))
    cell(tab, "y", 1).hover()
    assert "(1 + 2) / 2 = 1.5" in readout(tab)


def test_upsampling_shows_copies_and_blends(show):
    x = leaf([[[[0, 16], [32, 64]]]])
    tab = show(pages.upsample(x))
    cell(tab, "y", 6).hover()
    assert shown(tab, "x", ".window") == [16]
    choose(tab, mode="bilinear")
    y = F.interpolate(x, scale_factor=2, mode="bilinear")
    assert shown(tab, "y") == flat(y)
    cell(tab, "y", 1).hover()
    assert "0.75·0 + 0.25·16 = 4" in readout(tab)
    choose(tab, view="Backward")
    y.backward(np.reshape(shown(tab, "dy"), y.shape))
    assert shown(tab, "dx") == pytest.approx(flat(x.grad), abs=0.0051)  # cells show two decimals


def test_a_refused_setting_shows_minidls_message(show):
    tab = show(pages.conv())
    choose(tab, padding=0, dilation=3)
    with pytest.raises(ValueError) as refusal:
        F.conv(np.ones((1, 1, 5, 5)), np.ones((2, 1, 3, 3)), dilation=3)
    assert tab.get_by_role("alert").locator("code").inner_text() == str(refusal.value)
    choose(tab, padding=1)
    assert len(shown(tab, "y")) == 2


TOUR = """() => {
  const faults = [];
  for (const radio of document.querySelectorAll("input")) {
    radio.click();
    for (const view of document.querySelectorAll("input[name=view]")) {
      view.click();
      if (document.documentElement.scrollWidth > innerWidth) faults.push("too wide");
      const cells = [...document.querySelectorAll("td")];
      for (const cell of cells.filter((_, i) => i % Math.ceil(cells.length / 12) === 0)) {
        cell.dispatchEvent(new Event("pointermove"));
        const text = document.querySelector(".readout").textContent;
        if (/undefined|NaN/.test(text) || !document.querySelector(".picked")) faults.push(text);
      }
    }
  }
  return faults;
}"""


@pytest.mark.parametrize("function", [pages.conv, pages.pool, pages.upsample])
def test_each_switch_and_view_fits_and_explains_its_cells(show, function):
    assert show(function(np.arange(12).reshape(2, 2, 3))).evaluate(TOUR) == []


def test_a_wide_product_scrolls_to_the_column_and_keeps_the_row_in_sight(show):
    tab = show(pages.conv(padding=2))
    cell(tab, "y", 48).hover()
    row, column = (
        tab.locator(f".product {mark}").first.bounding_box() for mark in (".partner", ".window")
    )
    assert 0 < row["x"] < column["x"] < 1280 - column["width"]


def test_nan_and_infinity_are_shown(show):
    tab = show(pages.pool([[np.nan, 1, -np.inf, -np.inf]], kernel_size=(1, 2), padding=0))
    assert tab.locator('.pictures td[data-name="y"]').all_text_contents() == ["NaN", "−∞"]  # noqa: RUF001


def test_a_page_works_in_a_notebooks_frame(show):
    tab = show(pages.Page("notebook", pages.upsample()._repr_html_()))
    frame = tab.frame_locator("iframe")
    cell(frame, "y", 0).hover()
    assert readout(frame).startswith("y[0, 0, 0] = 1·16")


def test_model_page_reads_out_the_models_numbers(show, rng):
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))
    image = rng.random((1, 5, 6), dtype=np.float32)
    tab = show(pages.model(model, image, target=1))
    maps = model[0](image[None])
    (gradient,) = minidl.grad(model[1:](maps)[0, 1], [maps])

    def number(label):
        name, text = readout(tab).split(" = ")
        assert name == label
        return pytest.approx(float(text), abs=1e-4)

    choose(tab, layer="0: Conv2D")
    weights, values, gradients = tab.locator(".card").nth(1).locator(".frame").all()
    weights.hover()
    assert model[0].weight[1, 0, 1, 1].item() == number("weight[1, 0, 1, 1]")
    values.hover(position={"x": 2, "y": 2})
    assert maps[0, 1, 0, 0].item() == number("value[1, 0, 0]")
    gradients.focus()
    for key in ["ArrowDown", "ArrowRight", "ArrowRight"]:
        tab.keyboard.press(key)
    assert gradient[0, 1, 1, 2].item() == number("gradient[1, 1, 2]")

    pixels = values.locator("canvas").evaluate(
        "canvas => [...canvas.getContext('2d').getImageData(0, 0, 4, 3).data]"
    )
    lightness = np.reshape(pixels, (12, 4))[:, :3] @ [0.3, 0.6, 0.1]
    assert np.all(np.diff(lightness[np.argsort(flat(maps[0, 1]))]) > -1)


def test_names_and_labels_stay_text(show):
    name = "</script><!--<img src=x onerror=alert(1)> & $title 猫"

    class Net(nn.Module):
        def __init__(self):
            self.parts = {name: nn.Linear(4, 2)}

        def forward(self, x):
            return self.parts[name](x.flatten(1))

    names = [name, "b"]
    tab = show(pages.model(Net(), np.ones((1, 2, 2)), class_names=names, label=0, title=name))
    assert tab.title() == tab.locator("h1").inner_text() == name
    assert f"True class: {name}" in tab.locator(".prediction").inner_text()
    choose(tab, layer=f"parts.{name}: Linear")
    assert tab.locator("figcaption").all_text_contents() == names
    assert tab.locator("img").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") <= 1280
