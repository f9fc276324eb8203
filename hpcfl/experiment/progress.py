"""What a run shows: a progress bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SHOWN = ("train_loss", "validation_accuracy", "test_accuracy", "guide_norm", "probe_accuracy")


def show(name: str, value: float) -> str:
    return f"{100 * value:.1f}%" if "accuracy" in name else f"{value:.4g}"


class Display:
    """Silent on every rank but the first."""

    def __init__(self, speaks: bool) -> None:
        self._console = Console(quiet=not speaks, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def rounds(self, done: int, total: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
        """Yields the function that takes each round's metrics."""
        latest: dict[str, Any] = {}
        printed = -1e9

        def summary(row: Mapping[str, Any]) -> str:
            names = [*_SHOWN, *(() if "test_accuracy" in row else ["test_loss"])]
            return "  ".join(f"{k.replace('_', ' ')} {show(k, row[k])}" for k in names if k in row)

        def line(row: Mapping[str, Any]) -> None:
            nonlocal printed
            if time.monotonic() - printed >= 2 or row["round"] == total:
                printed = time.monotonic()
                self.say(f"round {row['round']}/{total}  {summary(row)}")

        if not self._console.is_terminal or self._console.quiet:
            yield line
            return
        text = TextColumn("{task.description}", markup=False)
        columns = ("round", MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn(), text)
        with Progress(*columns, console=self._console, refresh_per_second=4) as bar:
            task = bar.add_task("", total=total, completed=done)

            def advance(row: Mapping[str, Any]) -> None:
                latest.update(row)
                bar.update(task, completed=row["round"], description=summary(latest))

            yield advance

    def result(self, result: Mapping[str, Any]) -> None:
        metric = result["metric"]
        lines = {f"source {metric}": result.get(f"source_{metric}")}
        for name, words in (("mean", "mean"), ("std", "std"), ("worst", "worst tenth")):
            lines[f"clients' {metric}, {words}"] = result.get(f"client_{metric}_{name}")
        for name, scores in {"target": result, **result.get("targets", {})}.items():
            lines[f"{name} {metric}"] = scores.get(f"target_{metric}")
            lines[f"{name} {metric}, untrained features"] = scores.get(f"untrained_{metric}")
        shown = {label: value for label, value in lines.items() if value is not None}
        for label, value in shown.items():
            self.say(f"{label:<{max(map(len, shown))}}  {show(metric, value)}")
