"""Fixtures that every test can use."""

import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import minidl

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _repeatable():
    """Each test starts from one seed, and leaves the default backend and threads as they were."""
    backend, threads = minidl.get_backend(), minidl.get_num_threads()
    minidl.manual_seed(0)
    yield
    minidl.set_backend(backend)
    minidl.set_num_threads(threads)


@pytest.fixture(params=minidl.available_backends())
def backend(request):
    """Runs a test once on each backend that works here."""
    with minidl.use_backend(request.param) as active:
        yield active


@pytest.fixture
def on_cpu():
    """For a test that is about NumPy arrays, so that it passes with MINIDL_BACKEND=cupy too."""
    if minidl.get_backend().device != "cpu":
        minidl.set_backend("numpy")


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the threads divide even small work, which goes through the cache in small tiles."""
    monkeypatch.setattr("minidl.backend.numpy.chunks.OVERHEAD", 1)
    if "numba" in minidl.available_backends():
        monkeypatch.setattr("minidl.backend.numba._overhead", lambda call: 1)
        monkeypatch.setattr("minidl.backend.numba.instructions.LEAST_WORK", 1)
        monkeypatch.setattr("minidl.backend.numba.instructions.TILE_BYTES", 1 << 14)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def chromium():
    """A headless browser that makes no requests of its own."""
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    features = ["background-networking", "component-update", "gpu", "quic", "sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=path, args=[f"--disable-{x}" for x in features]
        )


def pytest_addoption(parser):
    parser.addoption("--site", help="the folder that examples/course/build_site.py has built")
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if "chromium" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
