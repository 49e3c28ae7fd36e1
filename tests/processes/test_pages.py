"""What the web pages show of one run with a trained model and a failing contender."""

import json
import queue
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

TIMEOUT_SECONDS = 120
CAUSE = "no <b>convergence</b> after *3* tries"
SPEC = """
name = "{name}"
[models.{name}]
prior = "linear"
dim = 2
network.width = 8
recipe.steps = 2
[datasets.line]
source = "linear"
dim = 2
trials = 3
rows = 20
[contenders]
ridge = "ridge"
own = "{name}"
broken = "broken:Broken"
"""
BROKEN = f"""
from sklearn.linear_model import Ridge
class Broken(Ridge):
    def fit(self, X, y):
        raise ValueError({CAUSE!r})
"""


@pytest.fixture(scope="module")
def notifications(pages):
    """What the automation in the documentation sends to a webhook on loopback."""
    bodies = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kind = pages.call_prefect("block_types/slug/custom-webhook", "GET")["id"]
        selection = {"block_type_id": {"any_": [kind]}}
        schema = pages.call_prefect("block_schemas/filter", block_schemas=selection)[0]["id"]
        url = f"http://127.0.0.1:{server.server_port}"
        data = {"name": "test", "url": url, "json_data": {"text": "{{subject}}: {{body}}"}}
        block = pages.call_prefect(
            "block_documents/", name="test", block_type_id=kind, block_schema_id=schema, data=data
        )
        guide = (Path(__file__).parents[2] / "docs/pages.md").read_text()
        text = re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1].replace("BLOCK_ID", block["id"])
        automation = pages.call_prefect("automations/", **yaml.safe_load(text))
        yield bodies
        pages.call_prefect(f"automations/{automation['id']}", "DELETE")
        server.shutdown()


@pytest.fixture(scope="module")
def owner(pages, notifications, tmp_path_factory):
    user = type(pages.owner)(tmp_path_factory.mktemp("pages"), pages.owner.root)
    (user.directory / "spec.toml").write_text(SPEC.format(name=user.name))
    (user.directory / "broken.py").write_text(BROKEN)
    user.run(code=1)
    (user.parent,), user.children = pages.read_runs(user.name)
    yield user
    user.kill_processes()


@pytest.fixture(scope="module")
def page(pages):
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    credentials = {"username": "icj", "password": pages.secret, "origin": pages.mlflow_url}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        page = browser.new_page(http_credentials=credentials)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
        yield page
        browser.close()


def follow_link(page, pages, name):
    """Open a link of a description in this tab. MLflow would open a new one."""
    page.goto(f"{pages.mlflow_url}/{page.get_by_role('link', name=name).get_attribute('href')}")


def test_failure_is_one_sentence_in_prefect_and_reaches_a_person(owner, pages, notifications):
    message = pages.read_flow_run(owner.parent)["state"]["message"]
    assert message.startswith("broken failed on line") and CAUSE in message
    flow_run = {"flow_run_id": {"any_": [owner.parent["tags"]["icj.flow_run"]]}}
    logs = " ".join(log["message"] for log in pages.call_prefect("logs/filter", logs=flow_run))
    assert CAUSE in logs and "Traceback" not in logs
    text = notifications.get(timeout=TIMEOUT_SECONDS)["text"]
    assert text.startswith(f"Alarm in {owner.name}: broken failed")
    assert owner.parent["run_id"] in text


def test_children_have_distinct_names_and_the_settings_of_their_model(owner):
    children = {child["run_name"]: child for child in owner.children}
    assert set(children) == {"J+ ridge line #1", "ICJ+ own line #1", "true interval true line #1"}
    own = children["ICJ+ own line #1"]
    assert own["params"]["model.network.width"] == "8"
    assert owner.parent["metrics"]["width/ICJplus own line"] == own["metrics"]["width"]
    smallest = min(child["metrics"]["width"] for child in owner.children)
    assert own["metrics"]["relative_width"] == pytest.approx(own["metrics"]["width"] / smallest)


def test_browser_goes_from_prefect_to_the_run_its_charts_and_its_model(owner, pages, page):
    page.goto(pages.prefect_url)
    page.get_by_placeholder("admin:pass").fill(pages.secret)
    page.get_by_role("button", name="Login").click()
    expect(page.get_by_role("link", name="Deployments")).to_be_visible()
    (artifact,) = pages.list_for_flow_run("artifacts", owner.parent)
    page.goto(f"{pages.prefect_url}/artifacts/artifact/{artifact['id']}")
    expect(page.locator("strong", has_text=CAUSE)).to_be_visible()
    expect(page.get_by_role("table").first).to_contain_text("ridge")
    assert page.get_by_role("table").evaluate_all(
        "tables => tables.every(table => table.offsetWidth <= table.parentNode.clientWidth)"
    )

    page.goto(page.get_by_role("link", name="Open this run in MLflow").get_attribute("href"))
    expect(page.locator("p", has_text="Failed:")).to_contain_text(CAUSE)
    expect(page.get_by_text("Welcome to MLflow Assistant")).to_be_hidden()
    follow_link(page, pages, "Compare the configurations")
    expect(page.get_by_text("Comparing 3 Runs")).to_be_visible()
    page.go_back()
    follow_link(page, pages, "Chart all runs")
    page.get_by_placeholder("Search metric charts").fill("width/ICJ")
    expect(page.get_by_text("width/ICJplus own line").first).to_be_visible()

    page.goto(f"{pages.mlflow_url}/#/models/{owner.name}/versions/1")
    expect(page.locator("p", has_text=f"models:/{owner.name}/1")).to_contain_text("prior linear")
    page.get_by_role("link", name=f"{owner.name} #1").click()
    page.get_by_role("tab", name="Overview").click()
    follow_link(page, pages, re.compile("^Report$"))
    expect(page.frame_locator("iframe").get_by_text("The target coverage is 90%")).to_be_visible()


def test_browser_shows_the_report_with_text_as_text(owner, page):
    page.goto((owner.directory / "out/report.html").as_uri())
    expect(page.get_by_text(CAUSE).first).to_be_visible()
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert widths and all(widths)
