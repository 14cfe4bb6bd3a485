"""The lessons' times at `laptop`, with an empty data cache, and their slow cells. Run nothing else meanwhile.

    python benchmarks/speed/lessons.py [--fp32] [LESSON ...]

To time another commit, put a checkout of it on PYTHONPATH.
"""

import argparse
import contextlib
import os
import tempfile

import jupytext
import nbformat

from course_lib.cli.notebooks import SHIPPED, choose
from course_lib.cli.running import execute, output_folder
from course_lib.runtime.storage import read_record

WITHOUT_BF16 = "import torch\ntorch.cpu._is_avx512_bf16_supported = lambda: False"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*")
    parser.add_argument("--fp32", action="store_true", help="as on a processor without bf16")
    arguments = parser.parse_args()
    paths = choose(arguments.lessons)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["WORKBOOK_VIEWS"] = "0"  # as in JupyterLab, where none are stored
        os.environ["WORKBOOK_CACHE"] = scratch
        for path in paths:
            notebook = jupytext.read(SHIPPED / f"{path.stem}.py")
            notebook.cells[:0] = [nbformat.v4.new_code_cell(WITHOUT_BF16)] * arguments.fp32
            executed, failure = execute(notebook, {})
            if failure is not None:
                raise failure
            results = read_record(output_folder(executed) / "results.json")
            print(path.stem, f"{results['seconds']:.0f} s", results["metrics"], results["claims"], flush=True)
            for cell in executed.cells:
                if (seconds := cell.metadata.papermill.duration) >= 3:
                    print(f"{seconds:5.0f} s", cell.source.splitlines()[-1][:100], flush=True)
