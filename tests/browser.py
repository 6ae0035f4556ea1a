"""Loads a page in headless Chromium, and watches it through the DevTools protocol."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@dataclass
class Visit:
    value: object = None
    requests: list = field(default_factory=list)
    messages: list = field(default_factory=list)


def _received(pipe):
    pending = b""
    while chunk := pipe.read1():
        *whole, pending = (pending + chunk).split(b"\0")
        yield from map(json.loads, whole)


def visit(page, expression, profile):
    """What the page asked for and logged, and the value of a JavaScript expression once it has loaded."""
    # Chromium speaks the protocol on descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", shutil.which("chromium"), *FLAGS]
    with subprocess.Popen(
        [*command, f"--user-data-dir={profile}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as browser:
        incoming, events, session = _received(browser.stdout), [], {}

        def call(method, **params):
            browser.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **session}).encode() + b"\0")
            browser.stdin.flush()
            while "id" not in (message := next(incoming)):
                events.append(message)
            return message["result"]

        try:
            target = call("Target.createTarget", url="about:blank")
            session.update(call("Target.attachToTarget", **target, flatten=True))
            for domain in ("Network", "Log", "Runtime", "Page"):
                call(f"{domain}.enable")
            events.clear()
            call("Page.navigate", url=page.as_uri())
            while not any(event["method"] == "Page.loadEventFired" for event in events):
                events.append(next(incoming))
            seen = Visit(call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"])
        finally:
            browser.terminate()
    for event in events:
        if event["method"] == "Network.requestWillBeSent":
            seen.requests.append(event["params"]["request"]["url"])
        elif event["method"] in ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"):
            seen.messages.append(event["params"])
    return seen
