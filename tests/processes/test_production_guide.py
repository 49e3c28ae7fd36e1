"""docs/production.md runs from top to bottom in one shell, and prints what it shows."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest

from conformal import load_model

PAGE = Path(__file__).parents[2] / "docs" / "production.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def create_script(blocks):
    """A file's block starts with a comment that names it."""
    parts = ["set -eu"]
    for language, code in blocks:
        if language == "sh":
            parts.append(code)
        elif language in ("python", "py"):
            parts.append(f"python - <<'END'\n{code}END")
        elif language in ("toml", "yaml"):
            parts.append(f"cat > {code.split()[1]} <<'END'\n{code}END")
    return "\n".join(parts)


def test_the_guide_ends_with_a_served_and_monitored_model(isolated_workspace):
    user = isolated_workspace
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    blocks = BLOCK.findall(PAGE.read_text("utf-8").replace("5001", str(port)))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = user.start("/bin/bash", "-c", create_script(blocks), PATH=path, no_proxy="127.0.0.1")
    user.wait_until(lambda: "Serving until" in shell.output(), shell)
    output, directory = shell.output(), user.directory
    for line in "".join(code for language, code in blocks if language == "text").splitlines():
        assert line in output
    assert set(user.list_listening_addresses()) == {"127.0.0.1"}

    model, query = load_model(directory / "model"), pd.DataFrame({"district": ["hill"], "area": 80})
    (served,) = json.loads(re.search(r'\{"predictions".*?\]\}', output)[0])["predictions"]
    expected = model.predict_interval(query).to_frame().assign(prediction=model.predict(query))
    assert served == pytest.approx(expected.iloc[0].to_dict())
    priced = pd.read_csv(directory / "priced.csv")
    assert priced["upper"].to_numpy() == pytest.approx(model.predict_interval(priced).upper)

    for name in ("report.html", "results/report.html"):
        assert "Coverage is too low" in (directory / name).read_text("utf-8")
    assert re.search(r"ALARM.*too little in", output)
    metrics = pd.read_parquet(directory / "results" / "metrics.parquet").set_index("label")
    assert metrics.loc["latest", "is_low"] and {"all", "hill"} < set(metrics.index)
