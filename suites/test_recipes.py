"""Real training jobs, moved by restart."""

import re

import pytest
from rig import REPOSITORY, until

RECIPES = REPOSITORY / "examples" / "recipes"
# It trains without end until its last move, and then for as many steps as it is told.
LAUNCH = """moves=$0
[ $GPUYARD_RESTART_COUNT -lt $moves ] && exec "$@" 1000000
until [ -s steps ]; do sleep 0.05; done
exec "$@" $(cat steps)"""


@pytest.mark.parametrize(
    ("recipe", "gpus", "moves"), [("pytorch", 1, 3), ("torchrun", 2, 1), ("lightning", 1, 1), ("trainer", 1, 1)]
)
def test_a_moved_job_ends_with_the_weights_of_one_left_alone(user, torch_bin, recipe, gpus, moves):
    user.environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    user.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    launcher = [torch_bin / "torchrun", "--nproc-per-node", 2] if gpus > 1 else [torch_bin / "python"]
    command = [*launcher, RECIPES / f"with_{recipe}.py"]
    options = ["--gpus", gpus, "--move", "restart", "--signal", "USR1", "--grace", "2m"]
    job = user.submit(*options, "--", "sh", "-c", LAUNCH, moves, *command)

    def is_training():
        log = user.ok("logs", job)
        assert user.json("show", job)["state"] == "running", log
        return len(re.findall(r"^step |'loss'", log.split("saved at")[-1], re.MULTILINE)) > 1

    for _ in range(moves):
        until(is_training, "it trains", seconds=300)
        before = user.json("show", job)["gpus"]
        user.ok("move", job)
        assert not set(before) & set(user.json("show", job)["gpus"])
    saves = [int(step) for step in re.findall(r"saved at step (\d+)", user.ok("logs", job))]
    assert len(saves) == moves and saves == sorted(set(saves)) and saves[0] > 0, user.ok("logs", job)

    (user.home / "steps").write_text(str(saves[-1] + 20))
    alone = user.submit("--gpus", gpus, "--", *command, saves[-1] + 20)
    assert user.run("wait", job, alone).returncode == 0, user.ok("logs", job)
    moved, unmoved = (user.ok("logs", each) for each in (job, alone))
    assert re.findall(r"trained to \w+", moved) == [re.search(r"trained to \w+", unmoved)[0]]
    # One that had started again from nothing would end with the same weights too.
    assert not re.search(r"^step 0$|'loss'.*'loss'", moved.split("saved at")[-1], re.MULTILINE | re.DOTALL)
    assert "Traceback" not in moved and user.json("show", job)["warnings"] == []
