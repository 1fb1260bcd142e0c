"""An Executor's job: `python -m gpuyard._worker CALL LABEL…`. The labels are for `ps` and `--mem auto`."""

import sys
from pathlib import Path

from ._calls import run_call

if __name__ == "__main__":
    sys.exit(run_call(Path(sys.argv[1])))
