"""Headless Chromium, driven through its debugging pipe, that can reach only 127.0.0.1."""

import base64
import itertools
import json
import os
import shutil
import subprocess
import time

import psutil

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--disable-dev-shm-usage", "--remote-debugging-pipe", "--lang=en-US", "--hide-scrollbars"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, profile, width=1700, height=900):
        sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [CHROMIUM, *_FLAGS, *sandbox, f"--user-data-dir={profile}", "about:blank"]
        # Chromium reads commands from descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._ids, self._unread, self._page = itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._page = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Runtime.enable")
        self.call("Network.enable")
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._page}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._unread:
                piece = self._process.stdout.read1()
                assert piece, "Chromium has ended"
                self._unread += piece
            line, _, self._unread = self._unread.partition(b"\0")
            answer = json.loads(line)
            if answer.get("id") == message["id"]:
                return answer.get("result", {})
            self.events.append(answer)

    def open(self, url):
        self.call("Page.navigate", url=url)

    def wait_for(self, expression, ready=bool, seconds=90):
        """The value of a JavaScript expression, once `ready` accepts it."""
        deadline = time.monotonic() + seconds
        while True:
            options = {"awaitPromise": True, "returnByValue": True}
            answer = self.call("Runtime.evaluate", expression=expression, **options)
            value = None if "exceptionDetails" in answer else answer.get("result", {}).get("value")
            if value is not None and ready(value):
                return value
            assert time.monotonic() < deadline, str(answer)[:2000]
            time.sleep(0.2)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def of(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def close(self):
        helpers = psutil.Process(self._process.pid).children(recursive=True)
        self.call("Browser.close")
        self._process.communicate(timeout=30)
        psutil.wait_procs(helpers, timeout=1)
