"""A store of each form beyond rows with one label, and the script to write them.

    PYTHONPATH=tests python -c "from formats import kinds; kinds.write('FOLDER')"

`format_1_kinds` is from the first version to store text, sets of labels and masks.
"""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
from data.stores import stores_of
from data.test_text import pretrained

SETTINGS = {
    "characters": {"source": {"dataset": "t.csv", "text": "text"}, "task": "next-token"},
    "pretrained": {
        "source": {"dataset": "t.csv", "text": "text"},
        "input": {"tokeniser": "hf:./tokeniser"},
        "task": "multi-label",
    },
    "masks": {"source": {"dataset": "masks.npz"}, "task": {"name": "segmentation", "ignore": 255}},
}


def write(folder):
    Path(folder).mkdir()
    with contextlib.chdir(folder):
        os.environ["HPCFL_HOME"] = str(Path("home").absolute())
        Path("t.csv").write_text("text,label,split\nc a,p|q,train\na b c,q,train\nb z,,test\n")
        pretrained(Path("tokeniser"))
        masks = np.array([[[0, 7], [255, 7]]], np.uint8)
        np.savez("masks.npz", x_train=masks, y_train=masks, x_test=masks, y_test=masks)
        for settings in SETTINGS.values():
            stores_of(**settings)
        shutil.rmtree("home/digests")
