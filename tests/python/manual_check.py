"""Each page's opening program, run on its real model, prints the report that the page shows.

This takes too long for CI, so pytest collects it only when it is named, as `make manual-check` does.
"""

import shlex
import subprocess
import sys

import pytest

from support.manual import PAGES, opening, shows


@pytest.mark.parametrize("page", [page for page in PAGES if opening(page)], ids=lambda page: page.stem)
def test_the_opening_program_prints_its_report(page, tmp_path):
    program, report = opening(page)
    (tmp_path / "example.py").write_text(program)
    arguments = ["example.py"]
    if program.startswith("# torchrun "):
        arguments = ["-m", "torch.distributed.run", "--standalone", *shlex.split(program.split("\n")[0])[2:]]
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode != 0:
        pytest.fail(f"The program ended with status {done.returncode}:\n{done.stderr[-4000:]}", pytrace=False)
    if not shows(report, done.stdout):
        pytest.fail(f"The page shows:\n\n{report}\nThe program printed:\n\n{done.stdout}", pytrace=False)
