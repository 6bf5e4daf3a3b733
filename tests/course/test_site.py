"""The built site in Chromium. Building it needs the network, so `--site FOLDER` names it."""

import functools
import http.server
import re
import threading
from pathlib import Path

import pytest

from minidl.cli import main
from minidl.course.marking import CELL_TITLE

DOCS = Path(__file__).resolve().parents[2] / "docs" / "course"
TEXTS = {path.stem: path.read_text("utf-8") for path in sorted(DOCS.glob("[0-9]*.md"))}


def chapter_with(words):
    return next(name for name, text in TEXTS.items() if words in text)


# A kernel takes ten seconds to start, so only the chapters with something special run here.
CHAPTERS = sorted({chapter_with(x) for x in ("Tape(", "minidl explain", "health(", "compile(")})
FROM_HERE = "Run Selected Cell and All Below"
LAST_CELL = ".jp-CodeCell:not(:has(~ .jp-CodeCell))"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
FIT = """import minidl
from minidl import nn
train, test = minidl.data.load("sample")
layers = nn.Conv2D(1, 8, 5), nn.MaxPool2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
model = nn.Sequential(*layers)
minidl.fit(model, train, minidl.optim.Adam(model.parameters(), 0.01))
assert minidl.training.progress.is_notebook()  # or it would show no bar
print(f"Fitted: {minidl.evaluate(model, test).accuracy:.1%}")
minidl.explain.health(model, *next(iter(minidl.data.DataLoader(test, 32)))).plot()"""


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
def visit(address, chromium):
    """Opens a page of the site. Any request to another host fails the test."""
    requests = []

    def visit(page, **screen):
        # By default so tall that JupyterLab draws every cell.
        context = chromium.new_context(**screen or {"viewport": {"width": 1100, "height": 12_000}})
        context.set_default_timeout(120_000)
        context.on("request", lambda request: requests.append(request.url))
        tab = context.new_page()
        tab.goto(f"{address}/{page}")
        return tab

    visit.requests = requests
    yield visit
    for context in chromium.contexts:
        context.close()
    origin = address.rsplit("/", 1)[0]
    assert [url for url in requests if not url.startswith((origin + "/", "blob:", "data:"))] == []


@pytest.fixture
def open_notebook(visit):
    def open_notebook(name):
        tab = visit(f"lab/index.html?path={name}.ipynb")
        tab.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
        return tab

    yield open_notebook
    assert any(url.endswith(".whl") for url in visit.requests)  # the kernel's are seen too


def choose(tab, menu, name):
    command = tab.get_by_role("menuitem", name=name, exact=True)
    for _ in range(20):  # a notebook that is still loading can take the focus from the menu
        if command.is_visible():
            break
        tab.get_by_role("menuitem", name=menu, exact=True).click()
        tab.wait_for_timeout(500)
    command.click()


def wait_for_picture(tab, part):
    tab.wait_for_function(f"[...document.querySelectorAll('{part} img')].at(-1)?.naturalWidth > 0")


def output_after(tab, command, until):
    """All that the cells print after a `command` of the Run menu, once the last matches `until`."""
    choose(tab, "Run", command)
    last, errors = tab.locator(".jp-OutputArea").last, tab.get_by_text("Traceback (most recent")
    last.filter(has_text=re.compile(until)).or_(errors).first.wait_for()
    output = "\n".join(tab.locator(".jp-OutputArea").all_inner_texts())
    assert "Traceback" not in output and "Warning" not in output
    return output


def type_over(tab, text, code):
    tab.locator(".jp-CodeCell .cm-content").filter(has_text=text).click()
    tab.keyboard.press("ControlOrMeta+a")
    tab.keyboard.insert_text(code)


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_chapter_runs_up_to_its_exercise(chapter, open_notebook):
    tab = open_notebook(chapter)
    output = output_after(tab, "Run All Cells", until="Not started")
    for shown in re.findall(r"```text\n(.*?)```", TEXTS[chapter], re.S):
        assert shown in output
    wait_for_picture(tab, ".jp-Notebook")
    formulas = tab.locator("mjx-container")
    assert formulas.count() >= TEXTS[chapter].count("$$") // 2
    assert tab.locator("mjx-merror").count() == 0
    assert "$" not in "".join(tab.locator(".jp-RenderedMarkdown").all_inner_texts())


def test_an_answer_trains_survives_a_reload_and_is_marked(open_notebook, course, tmp_path):
    chapter = chapter_with("check.py col2im")
    tab = open_notebook(chapter)
    solution = (course / "solutions" / "col2im.py").read_text("utf-8")
    type_over(tab, "# Exercise", f"{CELL_TITLE.format('col2im')}\n{solution}")
    output = output_after(tab, FROM_HERE, until="True|False")
    assert float(re.search(r"unseen digits: ([\d.]+)%", output)[1]) > 90

    tab.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty", timeout=10_000)
    tab.reload()
    tab.locator(".jp-OutputArea").get_by_text("Right: col2im").wait_for()
    wait_for_picture(tab, LAST_CELL)  # what the answer did

    # From the list of files, which gives what is stored and not what is on screen.
    tab.locator(".jp-DirListing-item").filter(has_text=chapter).click(button="right")
    with tab.expect_download() as download:
        tab.get_by_role("menuitem", name="Download", exact=True).click()
    download.value.save_as(tmp_path / "class" / "ada" / download.value.suggested_filename)
    marks = tmp_path / "marks.csv"
    assert main(["mark", str(tmp_path / "class"), "--exercises=col2im", f"--out={marks}"]) == 0
    assert marks.read_text("utf-8").splitlines()[1].startswith("ada,1,1")


def test_fit_and_a_plot_need_no_threads_safetensors_or_matplotlib(open_notebook):
    tab = open_notebook(chapter_with("check.py descend"))
    type_over(tab, "import check", FIT)
    output = output_after(tab, FROM_HERE, until="Fitted")
    assert float(re.search(r"Fitted: ([\d.]+)%", output)[1]) > 85
    wait_for_picture(tab, LAST_CELL)


def test_the_root_opens_on_the_course_on_a_phone_and_links_lead_on(visit):
    tab = visit("", **PHONE)
    advice = tab.locator(".jp-RenderedMarkdown p").filter(has_text="To hand it in")
    advice.wait_for()
    assert advice.bounding_box()["width"] > 250
    tab.get_by_role("link", name="glossary").tap()
    tab.get_by_role("heading", name="Glossary").wait_for()
