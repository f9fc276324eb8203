"""replay.py OUT RUN...: run each saved config again, into OUT/NAME, all in one launch."""

import sys
from pathlib import Path

import hpcfl

out, *runs = map(Path, sys.argv[1:])
for run in runs:
    hpcfl.run(run / "config.toml", out=out / run.name)
