import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from minidl.data import catalog
from minidl.data.catalog import CATALOG, DIGITS, FILES, Published
from minidl.data.sources import load


class Mirror(BaseHTTPRequestHandler):
    """Serves /mnist/FILE, after working through the server's list of faults."""

    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = self.server.files.get(self.path.removeprefix("/mnist/"))
        if fault == "silence":
            self.rfile.read(1)  # until the client hangs up
        elif content is None or isinstance(fault, int):
            self.send_error(fault or 404)
        else:
            content = b"<html>Log in</html>" if fault == "html" else content
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "half" else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch, write_idx, digits):
    """A loopback mirror of a 20-digit "mnist"."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    arrays = dict(zip(FILES, [digits.images, digits.labels] * 2, strict=True))
    server.files = {
        name: write_idx(tmp_path / name, array, True).read_bytes() for name, array in arrays.items()
    }
    server.faults, server.requests = [], []
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.cache = tmp_path / "cache" / "mnist"
    packed = [hashlib.sha256(file).hexdigest() for file in server.files.values()]
    unpacked = [hashlib.sha256(gzip.decompress(file)).hexdigest() for file in server.files.values()]
    monkeypatch.setitem(CATALOG, "mnist", Published(DIGITS, (), packed, unpacked))
    monkeypatch.setattr(catalog, "PAUSES_SECONDS", [0] * len(catalog.PAUSES_SECONDS))
    monkeypatch.setenv("MINIDL_MIRROR", server.url + "/{name}")
    monkeypatch.setenv("MINIDL_DATA", str(server.cache.parent))
    monkeypatch.setenv("no_proxy", "*")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def cached(server):
    return {path.name: path.read_bytes() for path in server.cache.iterdir()}


def test_only_the_good_answer_is_kept_and_it_is_fetched_once(server, digits, assert_same):
    server.faults = [403, 503, "html", "half"]
    train, test = load("mnist")
    assert_same(train, digits)
    assert test.class_names == DIGITS
    assert cached(server) == server.files
    load("mnist")
    assert len(server.requests) == 8


def test_the_next_mirror_is_tried(server, monkeypatch):
    monkeypatch.setenv("MINIDL_MIRROR", f"{server.url}/gone/, {server.url}/mnist/")
    load("mnist")
    assert server.requests[:2] == [f"/gone/{FILES[0]}", f"/mnist/{FILES[0]}"]


def test_a_silent_mirror_is_given_up(server, monkeypatch):
    monkeypatch.setattr(catalog, "TIMEOUT_SECONDS", 0.05)
    server.faults = ["silence"] * 10
    with pytest.raises(ConnectionError, match="timed out"):
        load("mnist")
    assert len(server.requests) <= 2


def test_offline_the_error_says_which_files_go_where(server, digits, assert_same):
    files, server.files = server.files, {}
    with pytest.raises(ConnectionError) as error:
        load("mnist")
    assert all(text in str(error.value) for text in (*FILES, str(server.cache), "404"))
    assert cached(server) == {}

    for name in FILES[:2]:  # compressed again
        (server.cache / name).write_bytes(gzip.compress(gzip.decompress(files[name]), 1))
    for name in FILES[2:]:  # unpacked by a browser
        (server.cache / name).with_suffix("").write_bytes(gzip.decompress(files[name]))
    assert_same(load("mnist")[1], digits)


def test_a_damaged_cache_is_repaired(server):
    load("mnist")
    (server.cache / FILES[1]).write_bytes(server.files[FILES[1]][:-9])
    load("mnist")
    assert cached(server) == server.files


def test_several_loads_can_fill_one_cache(server):
    with ThreadPoolExecutor(4) as pool:
        assert [len(train) for train, _ in pool.map(load, ["mnist"] * 4)] == [20] * 4
    assert cached(server) == server.files
