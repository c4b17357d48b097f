"""The command line. vLLM's parser reads the server's flags, and this one the rest, since it is quick."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from podline.cluster.config.file import read_config_file
from podline.cluster.config.parsing import FIELDS, Settings, build_config, read_flags, spellings_of, syntax_of
from podline.cluster.config.serve import Scale, ServeConfig
from podline.runner.errors import SetupError

_LOCAL_URL = "http://127.0.0.1:8000"
_EPILOG = "vLLM's other flags are taken too, or refused with what to do instead. docs/vllm.md lists them."
_BATCH_EPILOG = (
    f"It exits with 0 if every row succeeded, 2 if some failed, and 1 if it could not finish. {_EPILOG}"
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see {self.prog} --help)")


def parse_command(words: Sequence[str]) -> argparse.Namespace:
    """`flags` has the words that are the server's."""
    words = ["--help" if word.startswith("--help=") else word for word in words]
    parser = _build_parser(with_server_flags=not {"-h", "--help"}.isdisjoint(words))
    arguments, flags = parser.parse_known_args(words)
    arguments.flags = flags
    if arguments.flags and arguments.command in ("status", "apply", "undo"):
        parser.error(f"unexpected argument {arguments.flags[0].partition('=')[0]!r}")
    return arguments


def config_from(flags: Sequence[str], say: Callable[[str], None]) -> ServeConfig:
    given = read_flags(flags)
    file = given.values.pop("config", None)
    return build_config((read_config_file(Path(file)) if file else Settings()) | given, say)


def _positive[Number: (int, float)](kind: type[Number], what: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        with contextlib.suppress(ValueError):
            if 1e-6 <= (number := kind(text)) < 1e8:
                return number
        raise argparse.ArgumentTypeError(f"expected {what} above 0 and below 100 million, not {text!r}")

    return parse


_seconds, _count = _positive(float, "a number of seconds"), _positive(int, "a whole number")


def _build_parser(with_server_flags: bool) -> _Parser:
    parser = _Parser(prog="podline", description="An LLM serving cluster for TPU pods and for laptops.")
    parser.add_argument("--version", action="version", version=f"podline {version('podline')}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="Serve one or several models until Ctrl-C.", epilog=_EPILOG)
    plan = commands.add_parser(
        "plan", help="Say whether a model fits a TPU slice, and predict its speed and cost."
    )
    plan.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    plan.add_argument(
        "--emit", type=Path, metavar="DIR", help="Write the files for `ray up` and for KubeRay."
    )
    plan.add_argument("--reservation", metavar="NAME", help="With --emit: take slices from a reservation.")
    for flag, text in (
        ("--spot", "buy spot slices."),
        ("--flex-start", "buy slices by flex-start, each for up to seven days."),
        ("--queued", "ask for slices as queued resources, which wait for capacity."),
    ):
        plan.add_argument(flag, action="store_true", help=f"With --emit: {text}")
    for flag, kind, metavar, text in (
        ("--input-len", _count, "N", "Tokens in a prompt. Default: 1024."),
        ("--output-len", _count, "N", "Tokens in an answer. Default: 1024."),
        ("--concurrency", _count, "N", "Requests at once, for one replica. Default: as many as can run."),
        (
            "--request-rate",
            _positive(float, "a rate"),
            "R",
            "Search for the fewest chips for R requests a second.",
        ),
        ("--ttft", _seconds, "SECONDS", "A search's target for the mean time to the first token."),
        ("--tpot", _seconds, "SECONDS", "A search's target for the mean time for each further token."),
        ("--price", _positive(float, "a price"), "DOLLARS", "For one chip and hour."),
        ("--selftest", Path, "FILE", "Predict from what `podline selftest --json` has measured."),
    ):
        plan.add_argument(flag, type=kind, metavar=metavar, help=text)
    batch = commands.add_parser(
        "run-batch", help="Answer a file of requests in OpenAI's batch format.", epilog=_BATCH_EPILOG
    )
    for short, name, text in (
        ("-i", "input", "The requests, one on each line. A path, or a URL in gs://, s3:// or az://."),
        ("-o", "output", "The results, likewise. If it has some already, the batch resumes."),
    ):
        batch.add_argument(
            short, f"--{name}-file", f"--{name}_file", required=True, metavar="FILE", help=text
        )
    batch.add_argument(
        "--max-inflight",
        "--max_inflight",
        type=_count,
        metavar="N",
        help="Requests under way at once. Default: twice what the ready replicas can run.",
    )
    batch.add_argument(
        "--output-tmp-dir", "--output_tmp_dir", metavar="DIR", help="Where a piped input is kept meanwhile."
    )
    for each in (serve, plan, batch) if with_server_flags else ():
        _describe_server_flags(each)
    selftest = commands.add_parser(
        "selftest",
        help="Check and time this host's devices, or with --address a cluster's hosts and links.",
        epilog="With --address it takes the layout as `podline serve` does: --tpu, -pp, -tp, -dp, "
        "--hosts-per-stage, --prefill and --decode. Given a MODEL, each host also tries to open it.",
    )
    selftest.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="Write the report as JSON. Default: print it."
    )
    selftest.add_argument(
        "--timeout", type=_seconds, default=600, metavar="SECONDS", help="For each check. Default: 600."
    )
    status = commands.add_parser("status", help="Show a running server's models, replicas and roll-out.")
    status.add_argument("url", nargs="?", default=_LOCAL_URL)
    status.add_argument("--api-key", "--api_key", help="Default: $VLLM_API_KEY.")
    status.add_argument("--model", metavar="NAME", help="Show only this one of the server's models.")
    epilog = "It takes the admin key from $PODLINE_ADMIN_KEY, and exits with 1 if the config didn't take."
    apply = commands.add_parser("apply", help="Roll a running server to a config, and wait.", epilog=epilog)
    apply.add_argument("file", type=Path, help="A YAML file, as for `podline serve --config`.")
    apply.add_argument("--dry-run", action="store_true", help="Check it, and only say what would change.")
    undo = commands.add_parser("undo", help="Roll a running server back to the config before.", epilog=epilog)
    usage = commands.add_parser(
        "usage",
        help="Show tokens by tenant, model and day.",
        epilog="It takes the admin key from $PODLINE_ADMIN_KEY. Days are in UTC.",
    )
    usage.add_argument(
        "--start", metavar="YYYY-MM-DD", help="The first day. Default: 30 days up to the last."
    )
    usage.add_argument("--end", metavar="YYYY-MM-DD", help="The last day. Default: today.")
    usage.add_argument("--json", action="store_true", help="Print the answer of /admin/usage.")
    for each in apply, undo, usage:
        each.add_argument("--url", default=_LOCAL_URL, help=f"Default: {_LOCAL_URL}.")
    return parser


def _describe_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=FIELDS["model"].description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file with these flags as keys. Flags win.")
    for name, field in FIELDS.items():
        shown = not field.is_required() and field.default not in (None, [], False)
        default = f" Default: {field.default}." if shown and not isinstance(field.default, Scale) else ""
        parser.add_argument(*spellings_of(name), help=f"{field.description}{default}", **syntax_of(name))
