"""Run pages and examples, and write what they print and draw into the manual.

    python docs/refresh.py docs/tutorial.md examples/potts.py

A page's Python blocks run in order. Each is followed by its output and its figures, which replace the old
ones. An example's go under its link in examples.md.
"""

import io
import os
import re
import runpy
import shutil
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import pandas as pd

DOCS = Path(__file__).resolve().parent
OLD_RESULTS = r"(?:\n```text\n(?s:.*?)^```\n)?(?P<pictures>(?:\n!\[.*\]\(\S*images/.*\)\n)*)"
BLOCK = re.compile(r"(?P<kept>^```python\n(?P<code>(?s:.*?))^```\n)" + OLD_RESULTS, re.MULTILINE)
PROGRESS_BAR = re.compile(r"(?:^ +Step +Grad *\n)?^ +Progress .*\n(?:^ *[─━].*\n)+", re.MULTILINE)


def with_results(match: re.Match[str], printed: str, pictures: list[Path], page: Path) -> str:
    """A picture keeps the description that was written for it."""
    printed = "\n".join(line.rstrip() for line in PROGRESS_BAR.sub("", printed).splitlines())
    printed = re.sub(r"\n{3,}", "\n\n", printed).strip("\n")
    descriptions = iter(re.findall(r"!\[(.*)\]", match["pictures"]))
    links = [f"\n![{next(descriptions, '')}]({os.path.relpath(path, page.parent)})\n" for path in pictures]
    return match["kept"] + (printed and f"\n```text\n{printed}\n```\n") + "".join(links)


def run_page(page: Path, images: Path) -> str:
    """The page's text with fresh results. Its figures are saved in ``images``."""
    names, pictures = {"__name__": "__main__"}, list[Path]()

    def run(match: re.Match[str]) -> str:
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(match["code"], str(page), "exec"), names)
        first = len(pictures)
        for number in plt.get_fignums():
            pictures.append(images / f"{page.stem.lower()}-{len(pictures) + 1}.png")
            plt.figure(number).savefig(pictures[-1], dpi=100)
        plt.close("all")
        return with_results(match, printed.getvalue(), pictures[first:], page)

    return BLOCK.sub(run, page.read_text(encoding="utf-8"))


def run_example(script: Path, page: Path, images: Path) -> str:
    sys.argv = [str(script)]
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script), run_name="__main__")
    plt.close("all")
    pictures = [Path(shutil.copy(path, images)) for path in sorted(Path().glob("*.png"))]
    link = re.compile(rf"(?P<kept>^.*\(\.\./examples/{script.name}\).*\n){OLD_RESULTS}", re.MULTILINE)
    return link.sub(
        lambda match: with_results(match, printed.getvalue(), pictures, page), page.read_text("utf-8")
    )


if __name__ == "__main__":
    plt.switch_backend("Agg")
    pd.set_option("display.width", 120, "display.max_columns", 20)
    for path in [Path(name).resolve() for name in sys.argv[1:]]:
        with TemporaryDirectory() as folder, chdir(folder), plt.rc_context():
            if path.suffix == ".py":
                page = DOCS / "examples.md"
                page.write_text(run_example(path, page, DOCS / "images"), encoding="utf-8")
            else:
                path.write_text(run_page(path, DOCS / "images"), encoding="utf-8")
