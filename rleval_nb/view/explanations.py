"""What each finding means and what to do about it, from the manual's own page."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# Pieces of text, of which every second one is code.
Text = list[str]


def _page() -> Path:
    # A wheel has its own copy. An editable install uses the checkout's.
    packaged = Path(__file__).with_name("findings.md")
    return packaged if packaged.exists() else Path(__file__).parents[2] / "docs" / "findings.md"


def _text(cell: SyntaxTreeNode) -> Text:
    pieces = [""]
    for node in cell.walk():
        if node.type == "code_inline":
            pieces += [node.content, ""]
        elif node.type == "text":
            pieces[-1] += node.content
    return pieces


@cache
def explanations() -> dict[str, list[Text]]:
    """By code, its meaning and its cure."""
    tree = SyntaxTreeNode(MarkdownIt().enable("table").parse(_page().read_text(encoding="utf-8")))
    rows = ([_text(cell) for cell in node.children] for node in tree.walk() if node.type == "tr")
    return {first[1]: rest for first, *rest in rows if len(first) == 3 and not (first[0] or first[2])}
