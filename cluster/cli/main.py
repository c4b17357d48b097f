"""The `podline` command. Each subcommand imports what it needs, so that --help is quick."""

import os
import sys
from dataclasses import fields

from podline.cluster.cli.flags import config_from, parse_command
from podline.runner.errors import SetupError


def warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def do_without_torch() -> None:
    """For good. transformers reads a config just as well, and in a third of the time."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main(words: list[str] | None = None) -> int:
    try:
        arguments = parse_command(sys.argv[1:] if words is None else words)
        if arguments.command == "status":
            from podline.cluster.cli.status import show_status

            return show_status(arguments.url, arguments.api_key, arguments.model)
        if arguments.command == "apply":
            from podline.cluster.cli.apply import apply_config

            return apply_config(arguments.file, arguments.url, arguments.dry_run)
        if arguments.command == "undo":
            from podline.cluster.cli.apply import undo_config

            return undo_config(arguments.url)
        if arguments.command == "usage":
            from podline.cluster.cli.usage import show_usage

            return show_usage(arguments.url, arguments.start, arguments.end, arguments.json)
        if arguments.command == "selftest":
            from podline.cluster.selftest.command import selftest

            return selftest(arguments.flags, arguments.json, arguments.timeout)
        if arguments.command == "run-batch":
            from podline.cluster.batch.command import run_batch

            files = arguments.input_file, arguments.output_file
            return run_batch(*files, arguments.flags, arguments.max_inflight, arguments.output_tmp_dir)
        config = config_from(arguments.flags, warn).with_keys_from(os.environ)
        if arguments.command == "plan":
            os.environ["JAX_PLATFORMS"] = "cpu"  # Chips that this host may have stay free for a server.
            from podline.cluster.planner.emit import Purchase
            from podline.cluster.planner.report import show_plan
            from podline.cluster.planner.workload import Question

            question = Question(**{field.name: getattr(arguments, field.name) for field in fields(Question)})
            purchase = Purchase(arguments.spot, arguments.reservation, arguments.flex_start, arguments.queued)
            return show_plan(config, question, arguments.json, arguments.emit, purchase)
        if words is None:
            do_without_torch()
        from podline.cluster.cli.launch import serve_until_stopped

        return serve_until_stopped(config)
    except SetupError as error:
        print(f"podline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
