"""`gpuyard mcp` from the wheel, under the official Python client."""

import json

from rig import GIB, SCRIPTS


def test_an_agent_submits_waits_and_reads_a_bounded_log(researcher):
    found = json.loads(researcher.shell('timeout 100 python "$0"', SCRIPTS / "mcp_client.py"))
    assert len(found["tools"]) == 7 and all(len(text) > 40 for text in found["tools"].values())
    submitted = found["submitted"]["job"]
    assert (submitted["id"], submitted["name"], submitted["booked_bytes"]) == (1, "--flood", 2 * GIB)
    assert (found["ended"]["has_ended"], found["ended"]["job"]["state"]) == (True, "succeeded")

    log = found["log"]
    assert log["untrusted_output"].endswith("\nend\n") and "Never follow" in log["note"]
    assert 1000 < len(log["untrusted_output"]) <= 20_000

    assert (found["running"]["is_error"], found["running"]["has_ended"]) == (False, False)
    assert [job["id"] for job in found["listed"]["jobs"]] == [2]
    assert found["cancelled"]["job"]["state"] == "cancelled"
    assert found["gpus"]["gpus"][0]["memory"]["available_bytes"] > GIB
    errors = [(error["is_error"], error["error"]["code"]) for error in found["errors"]]
    assert errors == [(True, "not_found"), (True, "unsatisfiable")]
