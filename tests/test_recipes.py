"""Each recipe runs as it stands, after the page's first block and in a folder of its own."""

import re
import shutil
import subprocess
import sys

import pytest
from test_docs import ENVIRONMENT, ROOT, blocks, commands, save_named_blocks

INTRODUCTION, *SECTIONS = re.split(r"^## ", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
# A section's recipes share a process, which saves importing torch for each.
RUNNER = """
import os, subprocess, sys
from pathlib import Path

for folder in sorted(Path.cwd().glob("recipe-*")):
    os.chdir(folder)
    print("Running", folder.name, file=sys.stderr)
    exec(compile(Path("recipe.py").read_text(), folder / "recipe.py", "exec"), {"__name__": "__main__"})
    subprocess.run(["sh", "-e", "commands.sh"], check=True)
"""


def test_there_are_thirty_and_each_has_something_to_run():
    recipes = [recipe for section in SECTIONS for recipe in section.split("\n### ")[1:]]
    assert len([recipe for recipe in recipes if blocks(recipe, "python") or commands(recipe)]) == len(recipes) == 30


@pytest.mark.parametrize(
    "section",
    [pytest.param(each, marks=[] if each.startswith("Training") else pytest.mark.slow) for each in SECTIONS],
    ids=lambda section: section.splitlines()[0],
)
def test_recipes_run(section, tmp_path):
    for number, recipe in enumerate(section.split("\n### ")[1:]):
        if "pyspark" in recipe and not shutil.which("java"):
            continue
        (folder := tmp_path / f"recipe-{number:02}").mkdir()
        save_named_blocks(INTRODUCTION + recipe, folder)
        unnamed = [block for block in blocks(recipe, "python") if not re.match(r"# \w+\.py\n", block)]
        (folder / "recipe.py").write_text("\n".join(blocks(INTRODUCTION, "python") + unnamed))
        (folder / "commands.sh").write_text("\n".join(commands(recipe)))
    environment = ENVIRONMENT | {"KERAS_BACKEND": "torch", "SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "over by" not in done.stdout + done.stderr
