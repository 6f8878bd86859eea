"""A command's --help, with its options under their topics."""

from typing import Any

from typer.core import TyperArgument, TyperCommand


class TopicalCommand(TyperCommand):
    """Typer groups options only through rich, which is slow to import and draws boxes.

    It also wraps an argument's placeholder in brackets of its own, so arguments are spelled here.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if isinstance(each, TyperArgument))
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if isinstance(each, TyperArgument):
                name = str(each.metavar).strip("[].")
                sections.setdefault("Arguments", []).append((name, each.help or ""))
            elif record := each.get_help_record(ctx):
                topic = getattr(each, "rich_help_panel", None) or "Help"
                sections.setdefault(topic, []).append(record)
        width = max(len(name) for records in sections.values() for name, _ in records)
        for topic, records in sections.items():
            with formatter.section(topic):
                formatter.write_dl([(name.ljust(width), text) for name, text in records])
