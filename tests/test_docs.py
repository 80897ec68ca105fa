"""The examples in the docs run as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# These have test files of their own. Spark's has a session already.
RUN_ELSEWHERE = ("spark.md", "recipes.md", "architecture.md", "scans.md", "language-model.md")
SLOW = (
    "first-steps.md",
    "spatial.md",
    "stages.md",
    "processes.md",
    "planning.md",
    "exporting.md",
    "population.md",
    "mining.md",
    "doctor.md",
)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    return re.findall(r"^\$ (.*)", "".join(blocks(text, "console")), re.MULTILINE)


def save_named_blocks(text, folder):
    for block in blocks(text, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if blocks(page.read_text(), "python") and page.name not in RUN_ELSEWHERE
    ],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    """A page's Python runs as one script. A block that starts with a file's name is also saved as that file."""
    save_named_blocks(text := page.read_text(), tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks(text, "python")))
    for command in ["python page.py", *commands(text)]:
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "over by" not in done.stdout + done.stderr


def follow(tutorial, folder, first):
    save_named_blocks(text := (ROOT / "docs/tutorials" / tutorial).read_text(), folder)
    for command in [first, *commands(text)]:
        done = subprocess.run(command, shell=True, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        if "the data is missing" in done.stderr:
            pytest.skip(done.stderr.splitlines()[-1])
        assert done.returncode == 0, done.stderr
        assert "over by" not in done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:builtin type")
def test_the_tutorial_on_scans_gives_masks_that_itk_lays_on_the_true_ones(tmp_path):
    import SimpleITK as itk

    follow("scans.md", tmp_path, f"python {ROOT}/examples/hemispheres.py")
    for truth in (tmp_path / "lobes/labelsTr").iterdir():
        overlap = itk.LabelOverlapMeasuresImageFilter()  # It refuses another grid.
        overlap.Execute(*(itk.ReadImage(each, itk.sitkUInt8) for each in (truth, tmp_path / "masks" / truth.name)))
        assert overlap.GetDiceCoefficient() > 0.6


@pytest.mark.slow
def test_the_tutorial_on_a_language_model_generates_from_its_folder(tmp_path):
    assert re.search(r"The assert statement \w+", follow("language-model.md", tmp_path, "python texts.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_demo_runs_inside_its_limit_and_draws(tmp_path):
    command = [sys.executable, ROOT / "examples/brain_mri.py", "--steps", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Dice before.*Dice after.*peak memory +1\.\d\d GiB of 2\.00 GiB\n", done.stdout, re.DOTALL)
    assert (tmp_path / "runs/brain_mri.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "least_accuracy"),
    [("clothes.py --images 3000 --epochs 1", 60), ("sentences.py --sayings 300 --epochs 3", 75)],
)
def test_the_examples_on_real_data_learn_inside_their_limits(tmp_path, example, least_accuracy):
    script, *options = example.split()
    command = [sys.executable, ROOT / "examples" / script, *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "the data is missing" in done.stderr:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"accuracy +([\d.]+)%", done.stdout)[1]) > least_accuracy
    assert "over by" not in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java: apt install default-jre-headless")
def test_the_gru_on_spark_tells_late_flights_from_others(tmp_path):
    command = [sys.executable, ROOT / "examples/flights.py", "--epochs", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shares = list(map(float, re.findall(r"([\d.]+)% late", done.stdout)))
    assert (len(shares), shares[-1] > 3 * shares[0]) == (5, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "pattern", "least"),
    [
        ("search.py --steps 500 --members 4", r"population +test accuracy ([\d.]+)%", 70),
        ("copies.py --images 4000 --rounds 2", r"round 2 .* accuracy ([\d.]+)%", 70),
        ("negatives.py --seconds 15", r"mined .* precision ([\d.]+)%", 90),
        ("drift.py", r"part 5 .* tilted ([\d.]+)%", 75),
    ],
)
def test_the_examples_of_workers_and_serving_learn(tmp_path, example, pattern, least):
    script, *options = example.split()
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *options], cwd=tmp_path, capture_output=True, text=True
    )
    if "the data is missing" in done.stderr:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stderr
    assert float(re.search(pattern, done.stdout)[1]) > least
