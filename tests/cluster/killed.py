"""Kill runs again and again until they finish: `killed.py CASES.json`.

Each attempt is a fork, which spares it the import of torch. It gets KILL just before one of its
changes to the run folder. Prints the changes at which each case was killed, as JSON.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import hpcfl


def attempt(settings, out, survives, pattern=""):
    """Lets so many changes that match pass. Returns the next, or None if the run finished."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        count = itertools.count()

        def watch(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
                change = f"{event} {arguments[0]}"
                # What rmtree removes has a relative name.
                ours = out in change or not str(arguments[0]).startswith("/")
                if ours and pattern in change and next(count) == survives:
                    os.write(writing, change.encode())
                    signal.raise_signal(signal.SIGKILL)

        sys.addaudithook(watch)
        hpcfl.run(*settings, out=out)
        os._exit(0)
    os.close(writing)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    with os.fdopen(reading) as pipe:
        return pipe.read() or None


def everywhere(settings, out):
    """A fresh run for each moment, which then resumes."""
    for moment in itertools.count():
        if not (change := attempt(settings, f"{out}/{moment}", moment)):
            return
        hpcfl.run(*settings, out=f"{out}/{moment}")
        yield change


def while_saving(settings, out):
    """One run, killed in the middle of a save, just after a row was logged, and near its end."""
    for survives, pattern in ((2, "manifest"), (2, "os.mkdir"), (0, "result.json.")):
        yield attempt(settings, f"{out}/0", survives, pattern)
    hpcfl.run(*settings, out=f"{out}/0")


if __name__ == "__main__":
    file, kills = Path(sys.argv[1]), {}
    for name, (way, settings) in json.loads(file.read_text()).items():
        hpcfl.run(*settings, out=file.parent / "unbroken" / name)
        kills[name] = list(globals()[way](settings, str(file.parent / name)))
    print(json.dumps(kills))
