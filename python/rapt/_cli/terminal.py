"""Tables and progress bars: by rich on a terminal where it is installed, or else as plain text."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO, TypeVar

Item = TypeVar("Item")


def _can_draw(stream: TextIO) -> bool:
    return stream.isatty() and importlib.util.find_spec("rich") is not None


def progress(items: Sequence[Item], name_of: Callable[[Item], str]) -> Iterator[Item]:
    """Yields the items, and shows on a terminal which is being worked on."""
    if not _can_draw(sys.stderr):
        for number, item in enumerate(items, 1):
            if sys.stderr.isatty():
                print(f"[{number}/{len(items)}] {name_of(item)}", file=sys.stderr, flush=True)
            yield item
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    # A thread that redrew the bar would disturb a benchmark.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=len(items))
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=name_of(item), refresh=True)
            yield item


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> None:
    """The first `words` columns are set to the left, and the figures after them to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    if _can_draw(sys.stdout):
        from rich import box
        from rich.console import Console
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, show_edge=False)
        for index, heading in enumerate(headings):
            table.add_column(heading, justify="left" if index < words else "right", overflow="fold")
        for row in rows:
            table.add_row(*row)
        Console(markup=False).print(table)
        return
    for row in (headings, *rows):
        cells = (
            cell.ljust(width) if index < words else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
