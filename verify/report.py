"""The results of a self-check, as text with file paths redacted."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from comfy.model_management import InterruptProcessingException


class CheckResult(NamedTuple):
    error: float
    tolerance: float

    def __str__(self) -> str:
        return f"{self.error:.1e} (limit {self.tolerance:.1e})"


CheckFunction = Callable[[], CheckResult]


@dataclass
class Report:
    on_line: Callable[[str], object] | None = None  # called with each added line
    on_progress: Callable[[int, int], object] | None = None  # called with the completed and total case counts
    lines: list[str] = field(default_factory=list)
    passed: bool = True
    completed_count: int = 0
    total_count: int = 0

    def add_line(self, line: str) -> None:
        self.lines.append(line)
        if self.on_line:
            self.on_line(line)

    def set_progress(self, completed_count: int) -> None:
        self.completed_count = completed_count
        if self.on_progress:
            self.on_progress(completed_count, self.total_count)

    def add_failure(self, name: str, reason: object) -> None:
        self.passed = False
        self.add_line(f"FAIL {name}: {reason}")

    @contextmanager
    def capture_errors(self, name: str) -> Iterator[None]:
        """Record an exception as a failure of `name`, so that later checks still run. Interrupts propagate."""
        try:
            yield
        except InterruptProcessingException:
            raise
        except Exception as error:
            self.add_failure(name, format_error(error))

    def run_cases(self, name: str, cases: Mapping[str, CheckFunction]) -> None:
        """Add a line for each failing case or, if all pass, one line for the case closest to its tolerance."""
        passed_results = {}
        for case, measure in cases.items():
            with self.capture_errors(label := f"{name}, {case}" if case else name):
                result = measure()
                if result.error <= result.tolerance:  # false for NaN
                    passed_results[case] = result
                else:
                    self.add_failure(label, result)
            self.set_progress(self.completed_count + 1)
        if cases and len(passed_results) == len(cases):
            worst = max(passed_results, key=lambda case: passed_results[case].error / passed_results[case].tolerance)
            self.add_line(f"ok   {name}: {passed_results[worst]}" + (f" at worst, {worst}" if len(cases) > 1 else ""))

    @property
    def verdict(self) -> str:
        return "All passed." if self.passed else "Some checks failed."

    def __str__(self) -> str:
        """Return the verdict, then the failures, then the other lines."""
        return "\n".join([self.verdict, *sorted(self.lines, key=lambda line: not line.startswith("FAIL"))])


def format_error(error: Exception) -> str:
    return " ".join(redact_paths(f"{type(error).__name__}: {error}").split())[:400]


def redact_paths(text: str) -> str:
    return re.sub(
        r"""(?<![\w.])([A-Za-z]:)?[\\/]+([^\\/\n'"]+[\\/]+)+""", ".../", text.replace(str(Path.home()), "/home")
    )
