"""`gpuyard web`, in a real browser. With SCREENSHOTS set to a folder, each screen is saved there."""

import base64
import http.client
import json
import os
import socket
import subprocess
import urllib.parse
from pathlib import Path

import browser
import pytest
from rig import SCRIPTS, until

HOSTILE = "<img src=x onerror=alert(1)>"
HOLD = ["testjob", "--alloc", "9G", "--busy", 80, "--hold", "1h"]


@pytest.fixture
def serve():
    """Ask for it after the users, so that it ends first. It would start their daemons again as they are stopped."""
    servers = []

    def start(user, *options):
        servers.append(user.start("gpuyard", "web", "--listen", 0, *options, stdout=subprocess.PIPE))
        return servers[-1].stdout.readline().strip()

    yield start
    for server in servers:
        server.kill()
        server.wait()


def get(url, path=None, method="GET", **headers):
    address = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc, timeout=60)
    fields = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, f"{path or address.path}?{address.query}", headers=fields)
    return connection.getresponse()


class Window:
    def __init__(self, send, name):
        self.send, self.name = send, name

    def run(self, script, *arguments):
        return self.send("POST", "/execute/sync", {"script": script, "args": arguments})

    def shows(self, *texts, selector="main"):
        read = "return [...document.querySelectorAll(arguments[0])].map(node => node.innerText).join()"
        until(lambda: all(text in self.run(read, selector) for text in texts), f"{selector} has {texts}", 60)

    def click(self, selector):
        until(lambda: self.run("return !!document.querySelector(arguments[0])", selector), f"there is {selector}", 60)
        [element] = self.send("POST", "/element", {"using": "css selector", "value": selector}).values()
        self.send("POST", f"/element/{element}/click", {"": ""})

    def check(self, screen):
        assert self.run(
            "return document.documentElement.scrollWidth <= visualViewport.width * visualViewport.scale + 1"
        ), screen
        assert not self.run("return document.querySelector('main img')")
        if folder := os.environ.get("SCREENSHOTS"):
            Path(folder, f"{screen}-{self.name}.png").write_bytes(base64.b64decode(self.send("GET", "/screenshot")))


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
def test_each_screen_shows_the_team_and_a_user_steers_their_own_jobs(team, serve, width, scheme):
    alice, bob = team.alice, team.bob
    marked = (SCRIPTS / "marked.py").read_text().replace("range(20)", "range(10**6)")
    script = f"""printf '{HOSTILE}\\n10%%\\r\\033[1m90%%\\n'; testjob --alloc 9G --busy 80 --hold 1h & python3 -c "$0" &
        testjob --until go >/dev/null; echo later; wait"""
    failed = alice.submit("--project", "eyes", "--", "false")
    alice.run("wait", failed)
    training = alice.submit("--name", "resnet", "--mem", "20G", "--time", "2h", "--", "sh", "-c", script, marked)
    theirs = bob.submit("--name", HOSTILE, "--gpus", 2, "--time", "5h", "--", *HOLD)
    waiting = alice.submit("--name", "wide", "--gpus", 3, "--time", "3h", "--", *HOLD)
    team.carol.ok("reserve", "--group", "lab", "--gpus", 2, "--from", "10h", "--until", "2d")

    with browser.page(serve(alice), width, scheme) as send:
        window = Window(send, f"{width}-{scheme}")
        window.shows("0 of 3", "resnet", HOSTILE, "80%", "reserved for group lab")
        window.check("gpus")

        window.click("nav a[href='#timeline']")
        window.shows("bob", "for group lab", selector=".track")
        assert (
            window.run("return document.querySelectorAll('.stay[title*=\"wide (alice), will probably\"]').length") == 3
        )
        window.check("timeline")

        window.click("nav a[href='#jobs']")
        window.shows("needs 3 whole GPUs", "starts in about 5h", selector=f"[data-id='{waiting}']")
        assert not window.run("return document.querySelector(arguments[0])", f"[data-id='{theirs}'] button")
        window.shows("failed", selector=f"[data-id='{failed}']")
        window.check("jobs")
        window.click(f"[data-id='{waiting}'] [data-action=hold]")
        window.click(f"[data-id='{waiting}'] [data-action=release]")
        window.click(f"[data-id='{waiting}'] [data-action=cancel]")
        send("POST", "/alert/accept", {"": ""})
        alice.reaches(waiting, "cancelled")
        window.shows("cancelled", selector=f"[data-id='{waiting}']")
        window.click(f"[data-id='{waiting}'] [data-action=rerun]")
        alice.reaches(waiting, "queued")

        window.click(f"[data-id='{training}'] a")
        window.shows(f"{HOSTILE}\n90%", selector=".log")
        window.shows("GPU memory", "Where its time goes", "Host: ", "--mem 20G")
        (alice.home / "go").touch()
        window.shows("later", selector=".log")
        window.check("job")

        window.click("nav a[href='#usage']")
        window.shows("alice", "bob", selector="table")
        window.check("usage")
        window.click("a[href='#usage/project/30']")
        window.shows("eyes", selector="table")
        assert send("POST", "/se/log", {"type": "browser"}) == []


def test_only_requests_with_the_token_from_this_site_and_host_are_let_in(user, serve):
    url = serve(user)
    job = user.submit("--", *HOLD)
    cancel = f"/api/0/jobs/{job}/cancel"
    assert url.startswith("http://127.0.0.1:") and get(url).status == 200
    for other in (url.partition("?")[0], url[:-1], url + "0"):
        assert [get(other).status, get(other, "/api/board").status, get(other, cancel, "POST").status] == [401] * 3
    for headers in ({"Host": "evil.example"}, {"Origin": "http://127.0.0.1:1"}, {"Sec_Fetch_Site": "cross-site"}):
        assert [get(url, **headers).status, get(url, cancel, "POST", **headers).status] == [403] * 2
    paths = [cancel, "/api/7/ended", "/api/0/jobs/--all", "/api/0/jobs/99", "/page/../../etc/passwd"]
    assert [get(url, path).status for path in paths] == [405, 404, 400, 409, 404]
    assert user.json("show", job)["state"] == "running"
    assert get(url, cancel, "POST").status == 200 and user.json("show", job)["state"] == "cancelled"


def test_the_read_only_page_shows_no_more_than_any_user_sees_even_if_an_admin_serves_it(team, serve):
    team.carol.run("wait", team.carol.submit("--", "sh", "-c", "exit 3 # secret"))
    job = team.carol.submit("--", "sh", "-c", "testjob --hold 1h # secret.py", "secret.py")
    team.bob.submit("--name", "public", "--", *HOLD)
    url = serve(team.carol, "--read-only")
    stream = get(url, "/api/board")
    board = until(lambda: b'"user":"bob","name":null' in (line := stream.readline()) and line, "it has both")
    seen = board + get(url, "/api/0/ended").read()
    assert b"public" in seen and b'"failed"' in seen and b"secret" not in seen
    for path, method in (("", "GET"), ("/log", "GET"), ("/cancel", "POST")):
        assert get(url, f"/api/0/jobs/{job}{path}", method).status == 404
    with browser.page(url, 1280, "light") as send:
        window = Window(send, "read-only")
        window.click("nav a[href='#jobs']")
        window.shows("public", "carol")
        assert not window.run("return document.querySelector('main :is(button, .job a[href])')")


def test_browsers_that_read_nothing_add_no_client_to_the_daemon_and_keep_no_other_out(user, serve):
    url = serve(user)
    address = urllib.parse.urlsplit(url)
    user.ok("submit", "--each", "n=1..200", "--", *HOLD, "--exit={n}")
    stalled = [socket.create_connection((address.hostname, address.port)) for _ in range(300)]
    for connection in stalled:
        connection.sendall(f"GET /api/board?{address.query} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    stream = get(url, "/api/board")
    until(lambda: json.loads(stream.readline()).get("queued") == 192, "another is served")
    daemon = user.json("daemon", "status")["pid"]
    assert sum("socket:" in os.readlink(file) for file in Path(f"/proc/{daemon}/fd").iterdir() if file.exists()) < 12


def test_the_page_follows_every_server_and_shows_a_silent_one_as_unknown(lab, serve):
    lab["b"].user.submit("--name", "far", "--", "sh", "-c", "echo from afar; sleep 600")
    with lab.laptops_network(), browser.page(serve(lab.laptop), 1280, "light") as send:
        window = Window(send, "lab")
        window.shows("4 of 5", "far")
        assert window.run("return [...document.querySelectorAll('h2')].map(node => node.firstChild.data)") == [*"abc"]
        lab["a"].set_link("down")
        window.shows("a is unknown", "2 of 3")
        window.check("gpus")
        window.click("a.holder")
        window.shows("from afar", selector=".log")
        window.click("[data-action=cancel]")
        send("POST", "/alert/accept", {"": ""})
        lab["b"].user.reaches(1, "cancelled")
