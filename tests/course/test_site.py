"""The built site in Chromium. Building it needs the network, so `--site FOLDER` names it."""

import functools
import http.server
import re
import threading
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs" / "course"
# A kernel takes ten seconds to start. These have the tape, a page, BLAS, `health` and the compiler.
CHAPTERS = [next(DOCS.glob(f"{number}-*.md")) for number in (1, 3, 6, 9, 12)]
FIT = """import minidl
from minidl import nn
train, test = minidl.data.load("sample")
layers = nn.Conv2D(1, 8, 5), nn.MaxPool2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
model = nn.Sequential(*layers)
minidl.fit(model, train, minidl.optim.Adam(model.parameters(), 0.01))
assert minidl.training.progress.is_notebook()  # or it would show no bar
print(f"Fitted: {minidl.evaluate(model, test).accuracy:.1%}")"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address(request):
    """The site lies below the server's root, as it would on most hosts."""
    if (site := request.config.getoption("--site")) is None:
        pytest.skip("no --site was given")
    site = Path(site).resolve()
    handler = functools.partial(QuietHandler, directory=site.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}"
        server.shutdown()


@pytest.fixture
def open_notebook(address, chromium):
    # So tall that JupyterLab draws every cell.
    context, requests = chromium.new_context(viewport={"width": 1100, "height": 9000}), []
    context.set_default_timeout(120_000)
    context.on("request", lambda request: requests.append(request.url))

    def open_notebook(name):
        tab = context.new_page()
        tab.goto(f"{address}/lab/index.html?path={name}.ipynb")
        tab.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
        return tab

    yield open_notebook
    context.close()
    assert any(url.endswith(".whl") for url in requests)  # so the kernel's requests are seen too
    origin = address.rsplit("/", 1)[0]
    assert [url for url in requests if not url.startswith((origin + "/", "blob:", "data:"))] == []


def run_all(tab, until):
    """All that the cells print, once the last one's output matches `until`."""
    command = tab.get_by_role("menuitem", name="Run All Cells", exact=True)
    for _ in range(20):  # a notebook that is still loading can take the focus from the menu
        if command.is_visible():
            break
        tab.get_by_role("menuitem", name="Run", exact=True).click()
        tab.wait_for_timeout(500)
    command.click()
    last, errors = tab.locator(".jp-OutputArea").last, tab.get_by_text("Traceback (most recent")
    last.filter(has_text=re.compile(until)).or_(errors).first.wait_for()
    output = "\n".join(tab.locator(".jp-OutputArea").all_inner_texts())
    assert "Traceback" not in output and "Warning" not in output
    return output


def type_over(tab, text, code):
    tab.locator(".jp-CodeCell .cm-content").filter(has_text=text).click()
    tab.keyboard.press("ControlOrMeta+a")
    tab.keyboard.insert_text(code)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_runs_up_to_its_exercise(chapter, open_notebook):
    tab = open_notebook(chapter.stem)
    output = run_all(tab, until="Not started")
    for shown in re.findall(r"```text\n(.*?)```", chapter.read_text("utf-8"), re.S):
        assert shown in output
    tab.wait_for_function("document.querySelector('.jp-RenderedMarkdown img')?.naturalWidth > 0")


def test_an_answer_passes_and_trains(open_notebook, course):
    tab = open_notebook("4-col2im")
    type_over(tab, "# Exercise", (course / "solutions" / "col2im.py").read_text("utf-8"))
    output = run_all(tab, until="True|False")
    assert float(re.search(r"unseen digits: ([\d.]+)%", output)[1]) > 90


def test_fit_needs_neither_threads_nor_safetensors(open_notebook):
    tab = open_notebook("0-descent")
    type_over(tab, "import check", FIT)
    assert float(re.search(r"Fitted: ([\d.]+)%", run_all(tab, until="Fitted"))[1]) > 85
