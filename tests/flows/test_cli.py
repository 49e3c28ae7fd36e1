import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

from flows import launch, presets
from flows.cli import icj
from flows.deployments import SHIPPED, read_deployments
from flows.registry import flow_names, load_spec
from icl.training import Job, train

FILES = {
    "broken.toml": "alphas = [",
    "file": "",
    "bad.yaml": "deployments:\n"
    "- {name: a, entrypoint: flows.deployed.compare, parameters: {spec: quik}}",
    "holed.py": "import numpy as np\n"
    "def table(): X = np.ones((300, 2)); X[7, 1] = np.nan; return X, X[:, 0]",
    "damaged/model.json": '{"format": 1, "sha256": "0"}',
    "damaged/model.safetensors": "",
}
QUICK = "run quick --set models.quick-gpt2.architecture=set --set"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    (directory / "damaged").mkdir()
    for name, text in FILES.items():
        (directory / name).write_text(text)
    train(Job(network={"width": 8}, recipe={"steps": 1}), directory / "narrow")
    return directory


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run quik", "Unknown preset 'quik'. Did you mean 'quick'?"),
        ("run missing.toml", "missing.toml"),
        ("run broken.toml", "as TOML"),
        (f"{QUICK} alpha=0.2", "Unknown key 'alpha'. Did you mean 'alphas'?"),
        (
            f"{QUICK} datasets.sinusoid.trails=2",
            "datasets.sinusoid: Unknown key 'trails'. Did you mean 'trials'?",
        ),
        (f"{QUICK} learners.mpl.first=1", "Did you mean 'mlp'?"),
        (f"{QUICK} flow=compar", "Did you mean 'compare'?"),
        (f"{QUICK} seed", "key=value"),
        (f"{QUICK} alphas.x=1", "not a table"),
        (f"{QUICK} alphas=[1.5]", "alphas.0: Input should be less than 1; got 1.5."),
        (f"{QUICK} alphas=[nan]", "alphas.0"),
        (f"{QUICK} datasets.sinusoid.rows=0", "datasets.sinusoid.rows"),
        (f"{QUICK} datasets.sinusoid.trials=100000000", "the limit is"),
        (f"{QUICK} datasets.sinusoid.rows=1000000000000", "the limit is"),
        (f"{QUICK} datasets.sinusoid.source=sinusod", "Did you mean 'sinusoid'?"),
        (f"{QUICK} datasets.sinusoid.options.noise=-1", "noise"),
        (f"{QUICK} datasets.diabetes.queries=400", "442 rows"),
        (f"{QUICK} datasets.diabetes.source=holed:table", "NaN or infinity in row 7, column 1"),
        (f"{QUICK} datasets.diabetes.source=absent:table", "No module named 'absent'"),
        (f"{QUICK} datasets.sinusoid.rows=500", "rows; this checkpoint takes at most"),
        (f"{QUICK} datasets.sinusoid.dim=2", "2 columns"),
        (f"{QUICK} learners.set.use=narrow", "10 columns"),
        (f"{QUICK} learners.set.use=damaged", "damaged"),
        (f"{QUICK} learners.ridge.use=rigde", "Did you mean 'ridge'?"),
        (f"{QUICK} learners.set.use=quick-sets", "Did you mean 'quick-set'?"),
        (f"{QUICK} learners.ridge.options.alpha=-1", "'alpha' parameter"),
        (f"{QUICK} learners.mlp.options.steps=0", "steps"),
        (f"{QUICK} learners.set.score=normalized", "scale"),
        (f"{QUICK} learners.ridge.methods=[jacknife+]", "Did you mean 'jackknife+'?"),
        (f"{QUICK} learners.ridge.datasets=[diabetis]", "Did you mean 'diabetes'?"),
        (f"{QUICK} models.quick-set.recipe.step=1", "Did you mean 'steps'?"),
        (f"{QUICK} device=cuda:99", "CUDA"),
        ("run quick --out file/sub", "Cannot write"),
        ("run quick --dask many", "Cannot use 'many'"),
        ("train --set architecture=gtp2", "Did you mean 'gpt2'?"),
        ("train --out narrow", "another model"),
        ("serve bad.yaml", "deployment a: Unknown preset"),
    ],
)
def test_bad_input_gives_one_message_before_any_work(
    command, message, directory, home, monkeypatch
):
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(launch, "open_session", lambda _: pytest.fail("The servers were started."))
    result = CliRunner().invoke(icj, command.split(), catch_exceptions=False)
    assert result.exit_code == 1 and result.stderr.startswith("Error: ")
    assert message in result.stderr
    assert not list(home.iterdir())


def test_settings():
    changes = ["learners.mlp=", "alphas=[0.2, 0.3]", "learners.forest=forest", "name=a=b"]
    spec = load_spec("quick", changes)
    assert "mlp" not in spec.learners and spec.learners["forest"].use == "forest"
    assert (spec.alphas, spec.name) == ([0.2, 0.3], "a=b")


def test_a_spec_saved_by_notepad(tmp_path):
    text = presets.available()["quick"].read_text()
    (tmp_path / "quick.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_spec(str(tmp_path / "quick.toml")) == load_spec("quick")


def test_the_command_in_a_checkpoint_gives_its_job():
    job = Job(
        "set", "relu", 3, 7, {"standardize": True}, {"noise": 0.2}, {"name": "paper", "clip": 1.0}
    )
    assert load_spec({}, job.command().split()[3::2], "train").job() == job


@pytest.mark.parametrize("name", presets.available())
def test_presets_are_valid_and_described(name):
    spec = load_spec(name)
    assert type(spec).parse(json.loads(spec.model_dump_json())) == spec
    assert presets.available()[name].read_text().startswith("# ")


def test_every_flow_has_a_deployment_defined_once():
    assert (Path(__file__).parents[2] / "prefect.yaml").resolve() == SHIPPED.resolve()
    assert {deployment.flow for deployment in read_deployments(SHIPPED)} == set(flow_names())


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from flows.cli import icj; icj(['--help'], standalone_mode=False);"
        "assert not {'numpy', 'pandas', 'pydantic', 'prefect', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)


def test_prefect_and_mlflow_are_not_imported_before_their_environment_is_set():
    code = (
        "import sys, flows.deployed, flows.launch, flows.schedules, tasks.tracking.pages;"
        "flows.deployments.read_deployments(flows.deployments.SHIPPED);"
        "print(*{'prefect', 'mlflow', 'dask', 'matplotlib'} & set(sys.modules))"
    )
    assert run_python(code).stdout.split() == []


# Runs the real entry point after some imports, and reports at exit whether it froze the collector.
MAIN_SCRIPT = """
import atexit, gc, sys, {module}
from flows.cli import main
initial_count = gc.get_freeze_count()
atexit.register(lambda: print("frozen:", gc.get_freeze_count() > initial_count))
sys.argv = ["icj", "--version"]
main()
"""


def test_exit_skips_garbage_collection():
    assert run_python(MAIN_SCRIPT.format(module="numpy")).stdout.endswith("frozen: True\n")


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_exit_reports_no_leaks_after_triton_is_imported():
    assert run_python(MAIN_SCRIPT.format(module="triton")).stderr == ""


def test_one_module_imports_mlflow():
    root = Path(__file__).parents[2]
    files = [path for name in ("tasks", "flows") for path in (root / name).rglob("*.py")]
    # The text of a model's own code, in pyfunc.py, starts with its import.
    pattern = r'(^\s*(lazy )?(import|from) |import_module\(f?")mlflow\b'
    importers = [path.name for path in files if re.search(pattern, path.read_text(), re.MULTILINE)]
    assert importers == ["imports.py"]


def test_a_worker_refuses_an_output_folder_that_would_be_lost(home, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(home))
    from flows.options import Options
    from flows.runner import deployable

    state = deployable("compare").fn("quick", options=Options(out="results"))
    assert state.is_failed() and "absolute path" in state.message
