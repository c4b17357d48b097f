"""The `podline` command. Each subcommand imports what it needs, so that --help and mistakes are quick."""

import sys

from podline.cluster.flags import Parser, add_config_flags, config_from, parse_flags
from podline.runner.errors import SetupError


def build_parser() -> Parser:
    parser = Parser(prog="podline", description="An LLM serving cluster for TPU pods and for laptops.")
    commands = parser.add_subparsers(dest="command", required=True)
    add_config_flags(commands.add_parser("serve", help="Serve a model until Ctrl-C."))
    status = commands.add_parser("status", help="Show a running server's replicas and stages.")
    status.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    status.add_argument("--api-key", help="Default: $VLLM_API_KEY.")
    return parser


def main(words: list[str] | None = None) -> int:
    try:
        arguments = parse_flags(build_parser(), sys.argv[1:] if words is None else words)
        if arguments.command == "status":
            from podline.cluster.status import show_status

            return show_status(arguments.url, arguments.api_key)
        config = config_from(arguments)
        from podline.cluster.launch import serve_until_stopped

        return serve_until_stopped(config)
    except SetupError as error:
        print(f"podline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
