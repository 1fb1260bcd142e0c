"""Docker runs this for `--gpus`, as it would NVIDIA's hook. It makes a file for each GPU that docker names."""

import json
import sys
from pathlib import Path

minors, state = json.loads(Path(sys.argv[1]).read_text()), json.load(sys.stdin)
config = json.loads(Path(state["bundle"], "config.json").read_text())
wanted = dict(entry.split("=", 1) for entry in config["process"]["env"])["NVIDIA_VISIBLE_DEVICES"]
for uuid in minors if wanted == "all" else wanted.split(","):
    Path(f"/proc/{state['pid']}/root{config['root']['path']}/dev/nvidia{minors[uuid]}").touch()
