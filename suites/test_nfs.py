"""A state folder on NFS 4.2, with root squashed, in a virtual machine."""

import json

from guest import boot


def test_jobs_run_once_and_outlive_their_daemon_and_servers_that_share_a_home_keep_apart(tmp_path):
    said = boot("guest-nfs.sh", tmp_path, with_modules=True)
    assert " nfs4 " in said["mounted"] and "local_lock=none" in said["mounted"]
    assert (said["sweep"], said["run"], said["complaints"]) == ("", "foreground", "")
    assert json.loads(said["survivor"])["state"] == "running"
    assert "1" in said["other"].split()
    assert (json.loads(said["ended"])["exit_code"], said["log"]) == (7, "before after")
    assert said["ran"] == "1 2 3 4 5 6 after"
