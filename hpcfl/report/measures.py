"""The figures of result.json that get a table, and how a metric reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpcfl.errors import InputError
from hpcfl.options import suggest
from hpcfl.report.records import Record
from hpcfl.report.settings import Setting


@dataclass(frozen=True)
class Measure:
    key: str
    words: str
    metric: str
    higher: bool
    target: str | None = None
    """The name of a further target."""

    @property
    def name(self) -> str:
        return self.key if self.target is None else f"{self.key}_{self.target}"

    @property
    def label(self) -> str:
        return with_unit(self.words, self.metric)

    def scores(self, setting: Setting) -> dict[int, float]:
        return setting.scores(self.key, self.target)

    def floor(self, setting: Setting) -> dict[int, float]:
        """The scores of the untrained features."""
        is_transfer = self.key.startswith("target_")
        return setting.scores(f"untrained_{self.metric}", self.target) if is_transfer else {}


def scale(metric: str) -> int:
    """Accuracies are fractions in files and percentages on screen."""
    return 100 if "accuracy" in metric else 1


def with_unit(words: str, metric: str) -> str:
    return words[:1].upper() + words[1:] + (" (%)" if scale(metric) == 100 else "")


def find_measures(records: Sequence[Record], metric: str | None) -> list[Measure]:
    """For each task's main metric, or the one named: the targets, the source, the clients."""
    better = {k: v for record in records for k, v in record.result.get("better", {}).items()}
    if metric and better and metric not in better:
        raise InputError(f"--metric {metric}: these runs do not have it; {suggest(metric, better)}")
    mains = dict.fromkeys(r.result["metric"] for r in records if "metric" in r.result)
    targets = dict.fromkeys(name for r in records for name in r.result.get("targets", {}))
    measures = []
    for name in [metric] if metric else list(mains) or ["accuracy"]:
        words, higher = name.replace("_", " "), better.get(name, "higher") == "higher"
        possible = [
            Measure(f"target_{name}", f"target {words}", name, higher),
            *(
                Measure(f"target_{name}", f"target {words} on {t}", name, higher, t)
                for t in targets
            ),
            Measure(f"source_{name}", f"source {words}", name, higher),
            Measure(f"client_{name}_mean", f"clients' mean {words}", name, higher),
            Measure(f"client_{name}_worst", f"{words} of the worst tenth of clients", name, higher),
        ]
        mine = [r for r in records if metric or r.result.get("metric", name) == name]
        measures += [m for m in possible if any(r.score(m.key, m.target) is not None for r in mine)]
    return measures
