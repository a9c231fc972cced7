import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.live.cases import launch
from tests.support.reports import post, report

expect.set_options(timeout=120_000)


@pytest.fixture
def page(server):
    chromium = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(base_url=server.url)
        page.errors, requests = [], []
        page.on(
            "console", lambda message: message.type == "error" and page.errors.append(message.text)
        )
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        browser.close()
    assert [url for url in requests if not url.startswith((server.url, "data:", "blob:"))] == []


def test_a_real_job_appears_stalls_and_recovers_with_no_reload(processes, server, page):
    page.goto("/")
    expect(page.locator("main")).to_contain_text(f"rankpulse run --server {server.url} -- torchrun")

    launch(processes, server, "ddp_stall", 2)
    page.get_by_role("link", name="ddp_stall").click()
    expect(page.locator("h1")).to_have_text("ddp_stall")
    page.evaluate("window.neverReloaded = true")

    expect(page.locator("#verdict h2")).to_contain_text("has not entered ALLREDUCE SeqNum")
    expect(page.locator("#verdict .stack")).to_contain_text("fetch_sample")
    expect(page.locator("#ranks tr.culprit th")).to_have_text("1")
    expect(page.locator("#ranks td.waits")).to_have_count(1)
    expect(page.locator("#charts .scatterlayer .js-line").last).to_be_attached()
    expect(page).to_have_title("Stall: ddp_stall · rankpulse")

    (processes.folder / "release").touch()
    expect(page.locator("#verdict h2")).to_contain_text("The job finished")
    expect(page.locator("#past")).to_contain_text("has not entered")
    assert page.evaluate("window.neverReloaded")
    assert page.errors == []


def test_a_jobs_text_stays_text_and_folds_stay_open(server, page):
    markup = "<img src=x onerror=alert(1)>`<b>`"
    frames = [
        {"file": file, "line": 1, "function": markup, "code": markup}
        for file in ("a", "/site-packages/b")
    ]
    dead = report(
        job={"name": markup, "owner": markup},
        identity={"host": markup, "gaps": [markup]},
        state={"exit": {"error": markup, "stack_taken": True}},
        stacks=[{"name": markup, "frames": frames}],
        steps=[{"index": 0, "step": 0, "metrics": {markup: "NaN"}}],
    )
    post(server.http, dead, report(1)).raise_for_status()

    page.goto("/jobs/1")
    page.locator(".library summary").click()
    post(server.http, report(1, clock=101, state={"step": 77})).raise_for_status()

    expect(page.locator(".meta")).to_contain_text("step 77")
    expect(page.locator(".library details")).to_have_attribute("open", "")
    expect(page.locator("h1")).to_have_text(markup)
    expect(page.locator("figcaption")).to_have_text(markup)
    assert page.locator("main img, main b").count() == 0
    assert page.errors == []


def test_a_page_says_when_it_has_lost_the_server(server, page):
    page.goto("/")

    server.kill()
    expect(page.get_by_role("alert")).to_be_visible()
    server.start()

    expect(page.locator("#offline")).to_be_hidden()


def test_a_missing_job_gets_a_page(page):
    assert page.goto("/jobs/404").status == 404

    expect(page.locator("h1")).to_have_text("There is no job 404")
