"""Tables as plain text, and as pages of Markdown."""

import re
from collections.abc import Sequence
from pathlib import Path

MARKDOWN_FILE = "results.md"


def escaped(text: str) -> str:
    """As text, whatever it holds. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def aligned(rows: Sequence[Sequence[str]], figures: Sequence[int] = ()) -> list[str]:
    """The lines of a table in plain text. The columns of `figures` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if column in figures else "<" for column in range(len(widths))]
    return ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows]


class Page:
    """It is shown and saved a line at a time, so that a run that is stopped keeps what it had."""

    def __init__(self, folder: Path, title: str) -> None:
        self.folder, self.path, self.widths = folder, folder / MARKDOWN_FILE, list[int]()
        self.path.write_text("", encoding="utf-8")
        self._write(title, f"# {escaped(title)}")

    def _write(self, text: str, markdown: str) -> None:
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(markdown + "\n")

    def paragraph(self, text: str) -> None:
        self._write(f"\n{text}", f"\n{escaped(text)}")

    def table(self, *headings: str) -> None:
        """Spaces after a heading make its column wider."""
        self.widths = [len(heading) for heading in headings]
        self._write("", "")
        self.row(*headings)
        self.row(*("-" * max(width, 1) for width in self.widths))

    def row(self, *cells: object) -> None:
        def line(texts: list[str]) -> str:
            return "| " + " | ".join(text.ljust(width) for text, width in zip(texts, self.widths, strict=True)) + " |"

        texts = [str(cell).strip() for cell in cells]
        self._write(line(texts), line([escaped(text) for text in texts]))
