"""Build a static site on which the course's notebooks run in the browser, with nothing installed.

It is JupyterLite, with Pyodide from npm and the packages from PyPI. The site holds them all, and
asks no other host for anything. The build needs npm and the `site` extra.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from jupyterlite_pyodide_kernel.constants import PYODIDE_KERNEL_PLUGIN_ID, PYODIDE_VERSION

from notebooks import HERE, ROOT, write_notebooks

KERNEL_NEEDS = ["ipython", "jedi", "micropip"]  # in the versions that Pyodide's lock file names
# The rest of minidl's dependencies serve files, and safetensors has no wheel for the browser.
OTHER_PACKAGES = ["comm", "numpy", "threadpoolctl", "tqdm"]
ADVICE = """**Your work is saved as you type and at each run, in this browser on this device, and
nowhere else.** A private window forgets it, and so does clearing the browser's data. To hand it in,
or to keep a copy, choose File > Download with the chapter open, and send that `.ipynb` file as it
is. To start a chapter again, delete it in the list of files: the original comes back.

"""


def build_site(site: Path, answers: str = "exercises") -> None:
    """Build in a scratch folder, so that a failure leaves an earlier site whole."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_notebooks(scratch / "files", answers, kernel="python", advice=ADVICE)
        pyodide = scratch / "static" / "pyodide"
        fetch_pyodide(pyodide)
        kernel = {
            "disablePyPIFallback": True,
            "loadPyodideOptions": {"packages": add_packages(pyodide)},
        }
        settings = {
            "appName": "Inside minidl",
            "disabledExtensions": ["jupyterlab-jupytext"],  # it needs a server
            "exposeAppInBrowser": True,  # for site.js
            "settingsOverrides": {
                "@jupyterlab/docmanager-extension:plugin": {
                    "defaultViewers": {"markdown": "Markdown Preview"}
                },
                "@jupyterlab/notebook-extension:tracker": {"kernelShutdown": True},  # on closing
            },
            "litePluginSettings": {PYODIDE_KERNEL_PLUGIN_ID: kernel},
        }
        _write_json(scratch / "jupyter-lite.json", {"jupyter-config-data": settings})
        options = ["--apps", "lab", "--no-sourcemaps", "--no-unused-shared-packages"]
        _run(sys.executable, "-m", "jupyterlite_core", "build", *options, cwd=scratch)
        add_script(scratch / "_output" / "lab")
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(scratch / "_output", site)


def add_script(lab: Path) -> None:
    """Make JupyterLab's page run site.js."""
    shutil.copy(HERE / "site.js", lab)
    start, end = (lab / "index.html").read_text("utf-8").split("</head>")
    script = '<script type="module" src="site.js"></script>'
    (lab / "index.html").write_text(f"{start}{script}</head>{end}", "utf-8")


def fetch_pyodide(folder: Path) -> None:
    """Python itself, compiled to WebAssembly. npm's package has the lock file, but no wheels."""
    folder.parent.mkdir(parents=True)
    _run(shutil.which("npm"), "pack", f"pyodide@{PYODIDE_VERSION}", cwd=folder.parent)
    (archive,) = folder.parent.glob("*.tgz")
    with tarfile.open(archive) as contents:
        contents.extractall(folder.parent, filter="data")
    archive.unlink()
    (folder.parent / "package").rename(folder)


def add_packages(folder: Path) -> list[str]:
    """Put wheels beside Pyodide, make its lock file list just those, and return their names."""
    path = folder / "pyodide-lock.json"
    lock = json.loads(path.read_text("utf-8"))
    pinned, waiting = set(), list(KERNEL_NEEDS)
    while waiting:
        package = lock["packages"][waiting.pop().replace("_", "-")]
        pinned.add(f"{package['name']}=={package['version']}")
        waiting += package["depends"]
    target = ["--python-version", lock["info"]["python"], "--only-binary", ":all:"]
    target += ["--platform", f"pyemscripten_{lock['info']['abi_version']}_wasm32"]
    pip = sys.executable, "-m", "pip"
    _run(*pip, "download", "--no-deps", *target, *pinned, *OTHER_PACKAGES, cwd=folder)
    _run(*pip, "wheel", "--no-deps", ROOT, cwd=folder)

    lock["packages"] = {entry["name"]: entry for entry in map(_lock_entry, folder.glob("*.whl"))}
    _write_json(path, lock)
    return sorted(lock["packages"])


def _lock_entry(wheel: Path) -> dict[str, Any]:
    """All the packages are loaded at the start, so none has to list its imports or dependencies."""
    name, version, *_ = wheel.name.split("-")
    return {
        "name": name.lower().replace("_", "-"),
        "version": version,
        "file_name": wheel.name,
        "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest(),
        "install_dir": "site",
        "package_type": "package",
        "imports": [],
        "depends": [],
    }


def _run(*command: Any, cwd: Path) -> None:
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        sys.exit(f"{result.stdout.decode(errors='replace')}\nFailed: {' '.join(map(str, command))}")


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="site", help="default: site")
    parser.add_argument("--solutions", action="store_true", help="fill the exercises in")
    options = parser.parse_args()
    site = options.folder
    if shutil.which("npm") is None:
        parser.error("npm is not on PATH. It comes with Node.js, and fetches Pyodide")
    is_in_use = site.is_file() or any(site.glob("*"))
    if is_in_use and not (site / "static" / "pyodide").is_dir():
        parser.error(f"{site} holds something other than an earlier site. Name a new folder")
    build_site(site, "solutions" if options.solutions else "exercises")
    print(f"Serve it with: python -m http.server --bind 127.0.0.1 --directory {site}")
    print("Then open http://127.0.0.1:8000/")
