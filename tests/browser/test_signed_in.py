import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.processes import free_port
from tests.support.reports import post, report
from tests.support.server import Server


@pytest.fixture
def server(processes):
    server = Server(processes, "--auth", f"--slack-webhook=http://127.0.0.1:{free_port()}/hush")
    server.token = re.search(r"rp_admin_\S+", server.process.log.read_text())[0]
    server.http.headers["Authorization"] = f"Bearer {server.token}"
    crashed = {"exit": {"signal": "SIGSEGV"}}
    post(server.http, report(state=crashed, world={"size": 1}, identity={"groups": []}))
    server.wait_for_incident(kind="crash")
    return server


def sign_in(page, token):
    page.get_by_label("A read or admin token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_an_alerts_link_leads_through_signing_in_to_muting_and_deleting(page, server):
    page.goto("/incidents/1")
    sign_in(page, "rp_admin_wrong")
    expect(page.get_by_text("That token is unknown or revoked.")).to_be_visible()
    assert Axe().run(page).violations_count == 0

    sign_in(page, server.token)
    expect(page.locator("#alerts")).to_contain_text("No answer: Connection refused")
    assert page.evaluate("document.cookie") == ""
    assert Axe().run(page).violations_count == 0

    page.goto("/jobs/1")
    page.get_by_role("button", name="8 hours").click()
    expect(page.locator("#mute")).to_contain_text("Muted for 8 h")
    page.get_by_role("button", name="Unmute").click()
    expect(page.locator("#mute")).to_contain_text("Mute for")

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="No jobs yet")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    page.goto("/")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_api_page_works_offline_and_can_try_a_route(page, server):
    page.goto("/docs")
    sign_in(page, server.token)

    page.get_by_text("List Jobs", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()

    expect(page.locator(".live-responses-table")).to_contain_text('"failed"')
    assert page.errors == []
