"""Static types, as a user's pyright sees them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def pyright(*arguments):
    # `--verifytypes` finds the package through the first Python on the path.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "pyright", "--outputjson", *arguments]
    result = subprocess.run(
        command, capture_output=True, env={**os.environ, "PATH": path}, timeout=900
    )
    return json.loads(result.stdout)


@pytest.mark.sample(0)
def test_a_user_project_passes_and_its_wrong_calls_are_reported():
    report = pyright("--project", Path(__file__).with_name("user_project"))
    assert report["summary"]["filesAnalyzed"] == 1
    assert report["generalDiagnostics"] == []


@pytest.mark.sample(0)
@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.3.0",
    reason="Older NumPy leaves the type arguments of `ndarray` unknown, in JAX's `ArrayLike` too.",
)
def test_the_public_api_is_completely_typed():
    report = pyright("--verifytypes", "treefreeze", "--ignoreexternal")["typeCompleteness"]
    assert [s for s in report["symbols"] if not s["isTypeKnown"] or s["isTypeAmbiguous"]] == []
    assert report["completenessScore"] == 1
