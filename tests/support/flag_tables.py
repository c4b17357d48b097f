"""Writes the tables of flags into docs/vllm.md, for `make docs`."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from podline.cluster.config.parsing import FIELDS, flag_of, serve_parser
from podline.cluster.config.vllm_flags import REFUSED, SYNONYMS, WITHOUT_EFFECT

_MARK = "<!-- The rest of this page is written by `make docs`. -->\n"


def flag_tables() -> str:
    theirs = serve_parser().vllm_defaults
    same = sorted(FIELDS.keys() & theirs.keys())
    parts = [
        "### Honoured",
        _table(("Flag", "Does"), ((_listed([name]), FIELDS[name].description or "") for name in same)),
        _table(
            ("Flag", "Is taken as"),
            ((_listed([name]), _listed([each.ours])) for name, each in SYNONYMS.items()),
        ),
        "### Without effect",
        _by_reason("Why", WITHOUT_EFFECT),
        "### Refused",
        _by_reason("What to do instead", REFUSED),
    ]
    return "\n\n".join(parts) + "\n"


def _by_reason(title: str, reasons: Mapping[str, str]) -> str:
    groups = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    return _table((title, "Flags"), ((reason, _listed(names)) for reason, names in groups.items()))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{flag_of(name)}`" for name in names)


def _table(titles: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in (titles, ("---", "---"), *rows))


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(f"{page.read_text().partition(_MARK)[0]}{_MARK}\n{flag_tables()}")
