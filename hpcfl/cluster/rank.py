"""The program of a rank that `launch` started. Its argument is the launch's private folder."""

import pickle
import sys
from pathlib import Path

from hpcfl.errors import HpcflError
from hpcfl.experiment import perform
from hpcfl.files import write_whole


def main(folder: Path) -> None:
    def hand_back(error: HpcflError) -> None:
        write_whole(folder / "error", pickle.dumps(error))

    try:
        perform(pickle.loads((folder / "request").read_bytes()), hand_back)
    except HpcflError as error:
        # The exit code stays 0: for any other, launchers print a page of their own.
        hand_back(error)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
