"""Each release's promises still hold, and what it stored still opens. The recordings are never edited."""

import json
import shutil
import sqlite3
import time

import pytest
from released import HOST, RELEASES, answers, surface, with_home

USAGE_IS_KEPT = 3 * 365 * 86400
VERSIONS = sorted(folder.name for folder in RELEASES.iterdir())


def without_additions(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [without_additions(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_no_command_flag_field_metric_or_label_has_gone(user):
    promised = {line for version in VERSIONS for line in (RELEASES / version / "surface.txt").read_text().splitlines()}
    assert promised and sorted(promised - surface(user)) == []


@pytest.mark.parametrize("version", VERSIONS)
def test_what_was_stored_opens_whole(user, root, version):
    shutil.copytree(RELEASES / version / "home", with_home(user))
    then = json.loads((RELEASES / version / "answers.json").read_text())
    gpus = zip(user.node.description()["gpus"], then["gpus"], strict=True)
    user.node.edit(gpus=[gpu | {"uuid": recorded["uuid"]} for gpu, recorded in gpus])
    if time.time() - then["ended"][0]["ended_ms"] / 1000 > USAGE_IS_KEPT:
        del then["usage"]
    # After a reboot, the last moments of a job that ended without its daemon aren't charged.
    for row in then.get("usage", []):
        row["gpu_hours"] = pytest.approx(row["gpu_hours"], rel=0.1)
    assert without_additions(answers(user), then) == then
    [waiting] = then["queued"]
    user.ok("release", waiting["id"])
    assert user.ok("logs", "-f", waiting["id"]) == f"{HOST}\n"


@pytest.mark.parametrize("harm", ["newer", "header", "truncated", "page"])
def test_a_newer_or_damaged_database_is_refused_with_advice_and_left_alone(user, harm):
    shutil.copytree(RELEASES / VERSIONS[-1] / "home", with_home(user))
    file = with_home(user) / "hosts" / HOST / "jobs.db"
    database = sqlite3.connect(file)
    [(page,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'jobs'")
    if harm == "newer":
        database.execute("PRAGMA user_version = 999")
    database.close()
    stored = bytearray(file.read_bytes())
    if harm == "truncated":
        del stored[len(stored) // 2 :]
    elif harm != "newer":
        start = 4096 * (page - 1) if harm == "page" else 0
        stored[start : start + 100] = bytes(range(100))
    file.write_bytes(stored)
    assert ("upgrade" if harm == "newer" else "restore it") in user.fails("submit", "--", "true")
    assert file.read_bytes() == stored
