"""The pages in headless Chromium. Every test also fails on a console error or a request."""

import re

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.explain import pages
from minidl.nn import functional as F

PROJECTOR = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def show(chromium, tmp_path):
    complaints, requests, path = [], set(), tmp_path / "page.html"

    def show(page, screen=PROJECTOR):
        tab = chromium.new_page(offline=True, **screen)
        tab.set_default_timeout(10_000)
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", lambda error: complaints.append(str(error)))
        tab.on("request", lambda request: requests.add(request.url))
        if isinstance(page, str):
            path.write_text(f"<!doctype html><meta charset=utf-8>{page}", "utf-8")
        else:
            page.save(path)
        tab.goto(path.as_uri())
        return tab

    yield show
    for context in chromium.contexts:
        context.close()
    assert complaints == []
    assert requests == {path.as_uri()}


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


@pytest.mark.parametrize("width", [500, 900])
def test_a_notebooks_frame_fits_its_page(show, width):
    tab = show(f'<div style="width: {width}px">{pages.conv()._repr_html_()}</div>')
    frame = tab.frames[1]
    for stride in (1, 3):
        choose(frame, stride=stride)
        frame.wait_for_function("() => Math.abs(innerHeight - document.body.offsetHeight) <= 2")
    assert readout(frame).startswith("y[0, 0, 0] = ")
    assert tab.locator("body").inner_text() == ""


def test_a_line_of_text_stays_where_a_notebook_removes_the_frame(show):
    tab = show(re.sub("<iframe.*</iframe>", "", pages.pool()._repr_html_(), flags=re.S))
    assert "run this cell to see the page" in tab.locator("body").inner_text()


ON_ONE_SCREEN = """() => {
  const faults = [];
  for (const radio of [...document.querySelectorAll("input")].reverse()) {
    const before = document.querySelector(`input[name=${radio.name}]:checked`);
    radio.click();
    for (const view of document.querySelectorAll("input[name=view]")) {
      view.click();
      const { scrollWidth, scrollHeight } = document.documentElement;
      const setting = document.querySelector("code").textContent;
      if (scrollWidth > 1280 || scrollHeight > 720) faults.push(setting);
    }
    before.click();
  }
  return faults;
}"""


@pytest.mark.parametrize("function", [pages.conv, pages.pool, pages.upsample])
def test_switches_and_product_share_a_projectors_screen(show, function):
    assert show(function()).evaluate(ON_ONE_SCREEN) == []


OUT_OF_REACH = """() => {
  const faults = [];
  for (const part of document.querySelectorAll("td, label, p.note, .frame")) {
    part.scrollIntoView({ block: "center", inline: "center" });
    const { left, right, width } = part.getBoundingClientRect();
    const scrolls = part.matches(".chart .frame");
    if (width < 20 || (!scrolls && (left < 0 || right > 390))) faults.push(part.outerHTML);
  }
  return document.documentElement.scrollWidth > 390 ? ["too wide"] : faults;
}"""


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (pages.conv, {"bias": [1, 2], "padding": 2}),
        (pages.pool, {"mode": "average", "x": np.arange(128).reshape(2, 8, 8)}),
        (pages.upsample, {"mode": "bilinear", "scale_factor": 3}),
    ],
)
def test_a_phone_reaches_every_cell(show, function, settings):
    tab = show(function(**settings), PHONE)
    for view, name in [("Forward", "y"), ("Backward", "dy")]:
        choose(tab, view=view)
        assert tab.evaluate(OUT_OF_REACH) == []
        cell(tab, name, 1).tap()
        assert readout(tab).startswith(f"{name}[0, 0, 1] = ")


def small_model_page():
    layers = nn.Conv2D(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 3)
    return pages.model(nn.Sequential(*layers), minidl.rand(1, 8, 8))


def test_a_phone_shows_the_models_pictures_and_reads_the_tapped_element(show):
    tab = show(small_model_page(), PHONE)
    for layer in ["All layers", "2: Flatten", "3: Linear", "0: Conv2D"]:
        choose(tab, layer=layer)
        assert tab.evaluate(OUT_OF_REACH) == []
    picture = tab.locator(".card").nth(2).locator(".frame").nth(1)
    side = picture.bounding_box()["width"] / 6
    picture.tap(position={"x": 4.5 * side, "y": 3.5 * side})
    assert readout(tab).startswith("value[2, 3, 4] = ")


@pytest.mark.parametrize("screen", [PROJECTOR, PHONE])
def test_another_layer_is_shown_from_its_top(show, screen):
    tab = show(small_model_page(), screen)
    choose(tab, layer="0: Conv2D")
    tab.locator(".card").last.scroll_into_view_if_needed()
    choose(tab, layer="1: ReLU")
    assert 0 < tab.locator("h2.call").bounding_box()["y"] < 200
    choose(tab, layer="3: Linear")
    assert tab.locator(".chart h2").first.inner_text().startswith("Class scores")


def test_the_back_button_restores_the_layer(show):
    tab = show(small_model_page())
    choose(tab, layer="1: ReLU")
    tab.goto("about:blank")
    tab.go_back()
    assert tab.locator("label:has(:checked)").inner_text() == "1: ReLU"
    assert tab.locator("h2.call").inner_text() == "ReLU()"


def checked(tab):
    return tab.locator("label:has(:checked)").all_inner_texts()


def test_a_reload_keeps_the_setting_and_back_returns_to_what_was_on_screen(show):
    tab = show(pages.conv())
    choose(tab, stride=2, padding=0, view="Backward")
    tab.reload()
    assert checked(tab) == ["Backward", "3", "2", "0", "1"]
    choose(tab, kernel_size=2)
    before = checked(tab), tab.locator("main").inner_text()
    tab.goto("about:blank")
    tab.go_back()
    assert (checked(tab), tab.locator("main").inner_text()) == before


def test_a_reload_keeps_the_layer_unless_the_page_has_been_replaced(show, tmp_path):
    tab = show(small_model_page())
    choose(tab, layer="3: Linear")
    tab.reload()
    assert checked(tab) == ["3: Linear"]
    pages.model(nn.Flatten(), np.ones((1, 2, 2))).save(tmp_path / "page.html")
    tab.reload()
    assert checked(tab) == ["All layers"]


# The cells that move, or whose sum is cut off, when the pointer comes to them.
UNSTEADY = """() => {
  const readout = document.querySelector(".readout");
  return [...document.querySelectorAll("td")].filter((_, i) => i % 7 === 0).filter((cell) => {
    const before = JSON.stringify(cell.getBoundingClientRect());
    cell.dispatchEvent(new Event("pointermove"));
    const isCut = innerWidth > 700 && readout.scrollHeight > readout.clientHeight + 1;
    return isCut || JSON.stringify(cell.getBoundingClientRect()) !== before;
  }).map((cell) => cell.outerHTML);
}"""


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (pages.conv, {"padding": 2}),
        (pages.pool, {"mode": "average"}),
        (pages.upsample, {"mode": "bilinear", "scale_factor": 3}),
    ],
)
def test_nothing_moves_under_the_pointer(show, function, settings):
    tab = show(function(**settings))
    for width in 1280, 390:
        tab.set_viewport_size({"width": width, "height": 720})
        for view in "Backward", "Forward":
            choose(tab, view=view)
            assert tab.evaluate(UNSTEADY) == []


def test_the_models_pictures_stay_still_when_the_hint_gives_way(show):
    tab = show(small_model_page(), {"viewport": {"width": 760, "height": 720}})
    picture = tab.locator(".frame").first
    before = picture.bounding_box()
    picture.hover()
    assert readout(tab).startswith("Grad-CAM[") and picture.bounding_box() == before


HIDDEN_MARKS = """() => [...document.querySelectorAll("td[data-name=dx]")].flatMap((cell) => {
  cell.dispatchEvent(new Event("pointermove"));
  return [...document.querySelectorAll(".product td.window")].filter((mark) => {
    const { x, y, width, height } = mark.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) !== mark;
  }).map((mark) => mark.outerHTML);
})"""


@pytest.mark.parametrize("function", [pages.conv, pages.pool])
def test_all_the_entries_that_add_up_are_in_view(show, function):
    tab = show(function(stride=1, padding=2))
    choose(tab, view="Backward")
    assert tab.evaluate(HIDDEN_MARKS) == []


@pytest.mark.parametrize(("page", "part"), [(pages.conv, "td"), (small_model_page, ".frame")])
def test_a_swipe_scrolls_and_chooses_nothing(show, page, part):
    tab = show(page(), PHONE)
    before, box = readout(tab), tab.locator(part).first.bounding_box()
    x, y, touch = box["x"] + 9, box["y"] + 9, tab.context.new_cdp_session(tab)
    for kind, rise in [("Start", 0), ("Move", 20), ("Move", 60), ("Move", 120), ("End", None)]:
        fingers = [] if rise is None else [{"x": x, "y": y - rise}]
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})
    tab.wait_for_function("() => scrollY > 0")
    assert readout(tab) == before


def test_a_column_keeps_the_filter_or_the_channel(show):
    tab = show(pages.conv())
    cell(tab, "y", 31).hover()
    cell(tab, "cols", 6).hover()
    assert readout(tab).startswith("y[1, 1, 1] = ")
    tab = show(pages.upsample(np.arange(8).reshape(2, 2, 2)))
    cell(tab, "y", 21).hover()
    cell(tab, "shares", 5).hover()
    assert readout(tab).startswith("y[1, 1, 1] = ")


def test_a_click_holds_a_cell_until_another_click_or_a_key(show):
    tab = show(pages.conv())

    def after_pointing():
        cell(tab, "y", 1).hover()
        cell(tab, "y", 0).hover()
        return readout(tab).split(" = ")[0]

    cell(tab, "y", 31).click()
    assert after_pointing() == "y[1, 1, 1]"
    cell(tab, "y", 32).click()
    assert after_pointing() == "y[1, 1, 2]"
    cell(tab, "y", 32).click()
    assert after_pointing() == "y[0, 0, 0]"
    cell(tab, "y", 31).click()
    tab.keyboard.press("Escape")
    assert after_pointing() == "y[0, 0, 0]"


def test_the_bias_and_the_inputs_of_a_weights_gradient_are_drawn(show):
    x = np.arange(1, 13).reshape(3, 4)
    tab = show(pages.conv(x, np.ones((2, 1, 2, 2)), [5, -7], padding=0))
    cell(tab, "y", 6).hover()
    assert (shown(tab, "b"), shown(tab, "b", ".partner")) == ([5, -7], [-7])
    choose(tab, view="Backward")
    assert shown(tab, "db") == np.reshape(shown(tab, "dy"), (2, 6)).sum(1).tolist()
    cell(tab, "dw", 7).hover()
    met = shown(tab, "x", ".window")
    assert met == x[1:, 1:].ravel().tolist()
    assert [np.dot(met, shown(tab, "dy", ".partner"))] == shown(tab, "dw", ".picked")


def test_grad_cam_of_the_last_feature_maps_opens_the_page(show):
    model = nn.Sequential(nn.Conv2D(1, 3, 3), nn.ReLU(), nn.GlobalAvgPool2D(), nn.Linear(3, 2))
    nn.init.constant_(model[0].bias, 1.0)
    model[3].weight = nn.Parameter(minidl.tensor([[0, 0, 0], [1, 2, -0.25]]))
    image = minidl.rand(1, 5, 5)
    tab = show(pages.model(model, image, target=1))
    assert "1: ReLU" in tab.locator(".cams h2").inner_text()
    tab.locator(".cams .frame").first.hover()
    name, number = readout(tab).split(" = ")
    expected = model[:2](image[None])[0, :, 1, 1] @ model[3].weight[1] / 9
    assert name == "Grad-CAM[0, 1, 1]"
    assert 0 < float(number) == pytest.approx(expected.item(), abs=1e-4)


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
