"""Headless Chromium, through ChromeDriver's own protocol."""

import contextlib
import json
import subprocess
import urllib.request

from cluster import free_ports
from rig import until

FLAGS = """--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1000,800"""


@contextlib.contextmanager
def page(address, width=None, scheme="light"):
    """Gives a function that sends a command to a window which shows the file or the URL."""
    (port,) = free_ports(1)

    def send(method, route, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{route}", body and json.dumps(body).encode(), method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)["value"]

    def is_ready():
        with contextlib.suppress(OSError):
            return send("GET", "/status")["ready"]

    with (
        subprocess.Popen(["chromedriver", f"--port={port}"], stdout=subprocess.DEVNULL) as driver,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(driver.terminate)
        until(is_ready, "ChromeDriver answers")
        wanted = {"goog:chromeOptions": {"args": FLAGS.split()}, "goog:loggingPrefs": {"browser": "ALL"}}
        session = "/session/" + send("POST", "/session", {"capabilities": {"alwaysMatch": wanted}})["sessionId"]
        stack.callback(send, "DELETE", session)
        if width:
            size = {"width": width, "height": 860, "deviceScaleFactor": 1, "mobile": width < 600}
            media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
            for command, parameters in (("setDeviceMetricsOverride", size), ("setEmulatedMedia", media)):
                send("POST", f"{session}/goog/cdp/execute", {"cmd": f"Emulation.{command}", "params": parameters})
        send("POST", f"{session}/url", {"url": address if isinstance(address, str) else address.as_uri()})
        yield lambda method, route, body=None: send(method, session + route, body)
