"""The recipes, made from the text of their page."""

import re
from pathlib import Path
from types import FunctionType

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
TEXT = PAGE.read_text(encoding="utf-8")
ROWS = [
    [cell.strip() for cell in line.split("|")[1:3]]
    for line in TEXT.splitlines()
    if line.startswith("| ") and not line.startswith("| Name |")
]


def _recipes():
    scope = {"__name__": "recipes"}
    for block in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL):
        exec(compile(block, PAGE, "exec"), scope)
    for name, expression in ROWS:
        if expression.startswith("`"):
            source = f"def {name.strip('`')}: return {expression.strip('`')}"
            exec(compile(source, PAGE, "exec"), scope)
    functions = {name: x for name, x in scope.items() if isinstance(x, FunctionType)}
    return {name: x for name, x in functions.items() if x.__module__ == "recipes"}


RECIPES = _recipes()
