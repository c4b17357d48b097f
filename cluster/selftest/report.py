"""What the checks have found, for the console and for a bug report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TextIO


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None  # None for what only informs
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


class Report:
    def __init__(self, console: TextIO) -> None:
        self._console = console
        self._heading = ""
        self._findings: list[tuple[str, Finding]] = []

    def say(self, text: str) -> None:
        print(text, file=self._console, flush=True)

    def add(self, place: str, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.add_from_all({place: [finding]})

    def add_from_all(self, findings: Mapping[str, Iterable[Finding]]) -> None:
        """A pod has many hosts, so of those that agree the console shows only the slowest."""
        alike: dict[tuple[str, bool | None, str], list[tuple[str, Finding]]] = defaultdict(list)
        for place, finding in ((where, each) for where in findings for each in findings[where]):
            self._findings.append((place, finding))
            failed_at = place if finding.passed is False else ""
            alike[finding.check, finding.passed, failed_at].append((place, finding))
        for group in alike.values():
            place, finding = max(group, key=lambda each: each[1].figures.get("seconds", 0))
            if (heading := place + f" and {len(group) - 1} more" * (len(group) > 1)) != self._heading:
                self.say(heading)
            self._heading = heading
            verdict = {True: "ok", False: "FAILED", None: "note"}[finding.passed]
            self.say(f"  {verdict:<7}{finding.check}: {finding.detail}")

    @property
    def failures(self) -> list[tuple[str, Finding]]:
        return [(place, finding) for place, finding in self._findings if finding.passed is False]

    def conclude(self) -> int:
        """The exit code."""
        self.say("\nThese checks failed. Don't serve from here." if self.failures else "\nAll checks passed.")
        for place, finding in self.failures:
            self.say(f"  {place}: {finding.check}: {finding.detail}")
        return 1 if self.failures else 0

    def as_json(self) -> dict[str, Any]:
        checks = [{"place": place} | asdict(finding) for place, finding in self._findings]
        return {"passed": not self.failures, "checks": checks}
