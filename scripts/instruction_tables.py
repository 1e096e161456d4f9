"""Rewrites the page of each instruction set from its table."""

from pathlib import Path

from nnkiln.targets.machines import TARGET_OF, machine_for

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "instructions"


def pages() -> dict[Path, str]:
    return {FOLDER / f"{target}.md": machine_for(target).manual() for target in TARGET_OF.values()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
