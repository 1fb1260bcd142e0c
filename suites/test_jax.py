"""An unmodified JAX loop's steps and verdicts."""

import json

import pytest
from rig import SCRIPTS

pytestmark = pytest.mark.alone


@pytest.mark.parametrize(
    ("options", "verdict", "data"),
    [
        ("--load=4", "starved_for_data", 0.75),
        ("--load=4 --log-every=1", "starved_for_data", 0.8),
        ("--load=4 --busy --log-every=1", "starved_for_data", 0.8),
        ("--load=0.5", "healthy", 0),
        ("--log-every=1", "healthy", 0),
        ("--log-every=10", "healthy", 0),
        ("--log-every=1 --save=60", "unknown", 0),
    ],
)
def test_waiting_for_input_is_told_from_waiting_for_the_device(user, torch_bin, options, verdict, data):
    report = profile(user, torch_bin, options)
    assert (report["steps"], report["verdict"]) == (60, verdict), report
    assert report["phases"]["DataLoading"] / sum(report["phases"].values()) == pytest.approx(data, abs=0.18)


def test_a_slow_validation_input_is_named_and_adds_no_steps(user, torch_bin):
    report = profile(user, torch_bin, "--evaluate=5")
    assert (report["steps"], report["verdict"]) == (60, "starved_for_data") and "validation" in report["evidence"]


def profile(user, torch_bin, options):
    del user.environment["LD_LIBRARY_PATH"]
    user.ok("profile", "--json-out=report", "--", torch_bin / "python", SCRIPTS / "jax_loop.py", *options.split())
    return json.loads((user.home / "report").read_text())
