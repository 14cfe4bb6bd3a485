"""Chromium, and a real JupyterLab that `workbook lab` starts."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import Browser, Error, sync_playwright

from course_lib.cli import main

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SETTINGS = {
    "notebook-extension/tracker": '{"windowingMode": "none"}',  # every cell is in the page, seen or not
    "apputils-extension/notification": '{"fetchNews": "false", "checkForUpdates": false}',
}
CONTEXT = "window.jupyterapp?.shell.currentWidget?.sessionContext"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("WORKBOOK_NEEDS_BROWSER") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser


@dataclass
class Lab:
    browser: Browser
    server: subprocess.Popen
    folder: Path
    address: str
    token: str

    def visit(self, path):
        page = self.browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(300_000)
        while self.server.poll() is None:
            try:
                page.goto(f"{self.address}/{path}?token={self.token}")
                self.wait_until_idle(page)
                return page
            except Error as error:
                if "ERR_CONNECTION_REFUSED" not in error.message:  # it is not listening yet
                    raise
                time.sleep(0.5)
        pytest.fail("JupyterLab did not start")

    def open(self, name, notebook=None):
        if notebook is not None:
            nbformat.write(notebook, self.folder / f"{name}.ipynb")
        return self.visit(f"lab/workspaces/{secrets.token_hex(4)}/tree/{name}.ipynb")

    def wait_until_idle(self, page):
        page.wait_for_function(f"{CONTEXT}?.kernelDisplayStatus == 'idle'")

    def command(self, page, name, **arguments):
        page.evaluate("([name, given]) => { window.jupyterapp.commands.execute(name, given) }", [name, arguments])

    def save(self, page):
        page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")

    def shut_down_kernel(self, page):
        page.evaluate(f"{CONTEXT}.shutdown()")


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, settings in SETTINGS.items():
        path = home / "config" / "lab" / "user-settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(settings)
    main(["init", str(home / "lessons"), "01"])
    folders = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime", "WORKBOOK_CACHE": "cache"}
    environment = os.environ | {name: str(home / folder) for name, folder in folders.items()} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "course_lib.cli", "lab", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    command += ["--ip=127.0.0.1", f"--port={port}", "--LabApp.extension_manager=readonly", "--log-level=ERROR"]
    with subprocess.Popen(command, env=environment, cwd=home / "lessons") as server:
        try:
            yield Lab(browser, server, home / "lessons", f"http://127.0.0.1:{port}", token)
        finally:
            server.terminate()
