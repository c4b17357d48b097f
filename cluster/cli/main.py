"""The `podline` command. Each subcommand imports what it needs, so that --help and mistakes are quick."""

import os
import sys
from pathlib import Path

from podline.cluster.cli.flags import Parser, add_config_flags, config_from, parse_flags
from podline.runner.errors import SetupError


def build_parser() -> Parser:
    parser = Parser(prog="podline", description="An LLM serving cluster for TPU pods and for laptops.")
    commands = parser.add_subparsers(dest="command", required=True)
    add_config_flags(commands.add_parser("serve", help="Serve a model until Ctrl-C."))
    plan = commands.add_parser("plan", help="Say whether a model fits a TPU slice, without needing one.")
    plan.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    plan.add_argument("--emit", type=Path, metavar="DIR", help="Write a `ray up` file and a Serve config.")
    add_config_flags(plan)
    commands.add_parser("selftest", help="Check and time the kernels and a transfer on this host's devices.")
    status = commands.add_parser("status", help="Show a running server's replicas and stages.")
    status.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    status.add_argument("--api-key", help="Default: $VLLM_API_KEY.")
    return parser


def main(words: list[str] | None = None) -> int:
    try:
        arguments = parse_flags(build_parser(), sys.argv[1:] if words is None else words)
        if arguments.command == "status":
            from podline.cluster.cli.status import show_status

            return show_status(arguments.url, arguments.api_key)
        if arguments.command == "selftest":
            from podline.cluster.selftest.command import selftest

            return selftest()
        config = config_from(arguments)
        if arguments.command == "plan":
            os.environ["JAX_PLATFORMS"] = "cpu"  # Chips that this host may have stay free for a server.
            from podline.cluster.planner.report import show_plan

            return show_plan(config, arguments.json, arguments.emit)
        from podline.cluster.cli.launch import serve_until_stopped

        return serve_until_stopped(config)
    except SetupError as error:
        print(f"podline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
