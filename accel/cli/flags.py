"""Makes a command's flags from declared options."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

import typer

from accel.config.schema import add_keywords, options_of

F = TypeVar("F", bound=Callable[..., Any])

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a checkpoint folder.")]
Source = Annotated[
    str, typer.Argument(metavar="MODEL_OR_DIR", help="A hub id, a checkpoint folder or a bundle.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", "--force", help="Replace an earlier output.")
]


def flags(
    group: Any,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    repeatable: Collection[str] = (),
) -> Callable[[F], F]:
    """Adds a flag for each of the group's options, whose value arrives in `**options`."""

    def add(command: F) -> F:
        keywords = []
        for name, option in options_of(group).items():
            if name in without or (only is not None and name not in only):
                continue
            kind: Any = option.type
            text = option.help + " Repeatable." * (name in repeatable)
            flag = typer.Option(help=text, metavar=option.metavar, rich_help_panel=option.heading)
            hint = Annotated[list[kind] if name in repeatable else kind, flag]  # type: ignore[valid-type]
            keywords.append((name, hint, option.default))
        return add_keywords(command, keywords)

    return add
