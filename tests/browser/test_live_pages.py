import re
import time

import pytest
from playwright.sync_api import expect

from rankpulse.simulator.job import SimulatedJob
from rankpulse.simulator.layout import Layout
from rankpulse.simulator.player import Player
from rankpulse.simulator.scenario import Scenario
from tests.browser.helpers import MARKUP, crash, serious_violations, simulate
from tests.live.cases import launch
from tests.support.processes import wait_for
from tests.support.reports import post, report


def test_a_real_job_appears_stalls_and_recovers_with_no_reload(processes, server, page):
    page.goto("/")
    expect(page.locator("main")).to_contain_text(f"rankpulse run --server {server.url} -- torchrun")

    launch(processes, server, "ddp_stall", 2, forked=True)
    page.get_by_role("link", name="ddp_stall").click()
    expect(page.locator("h1")).to_have_text("ddp_stall")
    page.evaluate("window.neverReloaded = true")

    expect(page.locator("#verdict h2")).to_contain_text("has not entered ALLREDUCE SeqNum")
    expect(page.locator("#stacks .merged").first).to_contain_text("fetch_sample")
    expect(page.locator("#ranks .is-c th")).to_have_text("1")
    expect(page.locator("#chain li").last).to_contain_text("Rank 1")
    expect(page.locator("#grid .missing")).to_have_count(1)
    expect(page.locator("#charts .scatterlayer .js-line").last).to_be_attached()
    expect(page).to_have_title("Stall: ddp_stall · rankpulse")
    expect(page.locator("#icon")).to_have_attribute("href", re.compile("warning|critical"))

    (processes.folder / "release").touch()
    expect(page.locator("#verdict h2")).to_contain_text("The job finished")
    expect(page.locator("#charts .scatterlayer .js-line").last).to_be_attached()
    expect(page.locator("#map-section")).to_contain_text("2 finished")
    assert page.evaluate("window.neverReloaded")

    page.get_by_role("link", name="Ranks", exact=True).click()
    expect(page.locator("#heat .heatmaplayer image")).to_be_attached()
    page.get_by_label("Sections").get_by_role("link", name="Incidents").click()
    page.locator("#short-waits summary").click()
    page.locator("#past a", has_text="has not entered").click()
    expect(page.locator("#timeline")).to_contain_text("Resolved")
    expect(page.locator("#grid .missing")).to_have_count(1)
    page.get_by_role("button", name="Copy as Markdown").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    assert "in fetch_sample" in page.evaluate("navigator.clipboard.readText()")
    assert page.errors == []


@pytest.mark.parametrize(
    ("script", "where", "words"),
    [
        ("lock_held_across_a_barrier", "#chain .box p", "in a file lock"),
        ("stall_before_a_store_key", "#verdict .notes code", "path"),
    ],
)
def test_a_wait_outside_any_group_is_shown_as_a_wait(processes, server, page, script, where, words):
    launch(processes, server, script, 3, forked=True)
    server.wait_for_incident(kind="stall")

    page.goto("/jobs/1")

    expect(page.locator("#map-section h2")).to_contain_text("2 waiting")
    expect(page.locator(where).first).to_have_text(words)


def test_the_button_takes_stacks_from_a_real_running_job(processes, server, page):
    launch(processes, server, "endless", 1, forked=True)
    page.goto("/")
    page.get_by_role("link", name="endless").click()
    expect(page.locator(".meta")).to_contain_text("a step")

    page.get_by_role("link", name="Ranks", exact=True).click()
    page.get_by_role("button", name="Take fresh stacks").click()

    expect(page.locator("#stacks .merged")).to_contain_text(
        re.compile("taken .* ago.*endless", re.S)
    )
    assert page.errors == []


def test_updates_keep_scroll_folds_charts_and_selection(processes, server, page):
    simulate(processes, server, "--fault=stall", "--culprit=9", "--after=6")
    server.wait_for_incident(kind="stall")
    page.goto("/jobs/1")

    def next_update():
        expect(page.locator("#verdict h2")).not_to_have_text(
            page.locator("#verdict h2").inner_text()
        )

    page.locator("#groups summary").click()
    plot = page.locator("#charts .js-plotly-plot").first
    plot.scroll_into_view_if_needed()
    plot.evaluate("plot => { plot.isTheSame = true }")
    where = "plot => [plot.isTheSame, scrollY]"
    before = plot.evaluate(where)
    page.evaluate("document.getElementById('theme').click()")  # Makes the charts redraw.
    next_update()
    next_update()
    assert before[1] > 0
    assert plot.evaluate(where) == before
    expect(page.locator("#groups")).to_have_attribute("open", "")

    page.locator("#verdict h2").select_text()
    selected = page.evaluate("String(getSelection())")
    for _ in range(3):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/jobs/1"))
    assert page.evaluate("String(getSelection())") == selected != ""
    expect(page.locator("#paused")).to_be_visible()


def test_the_fold_of_short_waits_stays_open_as_incidents_arrive(server, page):
    def play(seq, still=0):
        """Report that rank 0 has waited `still` seconds for rank 1, or that both have moved."""
        behind = {"key": "g", "seq": seq, "still": still}
        waiting = {**behind, "seq": seq + 1, "pending": {"op": "ALLREDUCE", "seq": seq + 1}}
        states = [
            {"still": still, "motionless": still, "groups": [group]}
            for group in (waiting if still else behind, behind)
        ]
        post(server.http, *(report(n, time.time(), state=state) for n, state in enumerate(states)))
        return server.incidents()

    def short_wait(number, seconds):
        wait_for(lambda: len(play(10 * number, seconds)) == number, server.incidents)
        wait_for(lambda: all(i["resolved_at"] for i in play(10 * number + 5)), server.incidents)

    short_wait(1, 5)
    page.goto("/jobs/1")
    expect(page.locator("#short-waits .incident")).to_be_hidden()
    page.get_by_text("1 short wait that ended by itself").click()

    short_wait(2, 25)

    expect(page.locator("#short-waits summary")).to_contain_text("2 short waits")
    assert page.locator("#short-waits .incident:visible").count() == 2
    assert page.errors == []


def test_the_map_is_arranged_by_group_and_used_by_keyboard(processes, server, page):
    simulate(processes, server, "--fault=stall", "--culprit=9", "--after=1")
    server.wait_for_incident(kind="stall")
    page.goto("/jobs/1")
    expect(page.locator("#map-section")).to_contain_text("1 at fault")

    with page.expect_response(re.compile("by=pipeline")):
        page.get_by_label("Arrange by").select_option("pipeline model parallel")
    page.reload()
    expect(page.get_by_label("Arrange by")).to_have_value("pipeline model parallel")
    page.locator("#map canvas").focus()
    expect(page.locator("#map p")).to_contain_text("Rank 9 · at fault")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")

    expect(page.locator("h1")).to_have_text("simulated / Rank 25")
    assert page.errors == []


@pytest.mark.parametrize(("theme", "width"), [("light", 1280), ("dark", 390)])
def test_every_page_is_accessible_and_fits(processes, server, page, theme, width):
    simulate(processes, server, "--fault=desync", "--culprit=9", "--after=2")
    server.wait_for_incident(kind="desync", culprits=[9])
    for run in "ab":
        crash(server, run, "node-7")
    page.emulate_media(color_scheme=theme)
    page.set_viewport_size({"width": width, "height": 800})

    ready = {
        "/": ".jobs",
        "/jobs/1": "#charts svg",
        "/jobs/1/ranks": "#heat svg",
        "/jobs/1/metrics": "#charts svg",
        "/jobs/1/time": "#goodput .legend",
        "/jobs/1/incidents": ".incident",
        "/jobs/1/ranks/9": "#charts svg",
        "/incidents": "#incidents",
        "/incidents/1": "#grid",
        "/hosts": "#exclude",
        "/goodput": "#totals",
        "/?q=nothing": ".empty",
    }
    for path, selector in ready.items():
        page.goto(path)
        expect(page.locator(selector).first).to_be_visible()
        assert serious_violations(page) == [], path
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.request.get(page.locator("#twin").evaluate("a => a.href")).ok
    assert page.errors == []


def test_a_slower_run_shows_where_its_time_goes_and_how_it_compares(server, page):
    for fault in (None, "slowdown"):
        scenario = Scenario(Layout.of(4), "llm", fault, after=30, head_start=140)
        player = Player(SimulatedJob(scenario), server.url)
        for _ in range(10):  # A round holds one profile.
            player.send_round()
        wait_for(lambda: server.get(f"jobs/{len(server.jobs())}/resources")["items"], "a reading")
        player.send_round({"code": 0})  # So that the page does not go stale.

    page.goto("/jobs/2")
    expect(page.locator("#verdict h2")).to_contain_text("the time goes to decode (shards.py:71)")
    page.goto("/jobs/2/metrics")
    expect(page.locator("#resources svg").first).to_be_visible()
    page.get_by_role("link", name="Time", exact=True).click()
    forward, backward = (page.locator(f".flame-box.{part}") for part in ("forward", "backward"))
    forward.get_by_role("button", name="attention").click()
    page.evaluate("new Promise(done => time.addEventListener('htmx:afterSettle', done))")
    expect(backward).to_be_hidden()  # The zoom outlasts a refresh.
    forward.get_by_role("button", name="attention").click()
    expect(backward).to_be_visible()
    assert serious_violations(page) == []

    page.get_by_role("link", name="Compare").click()
    expect(page.locator("#steps")).to_contain_text("decode (shards.py:71)")
    expect(page.locator("#charts figure").first.locator(".scatterlayer .trace")).to_have_count(2)
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    assert serious_violations(page) == [] and page.errors == []


def test_a_jobs_text_stays_text(server, page):
    crash(server)
    server.wait_for_incident(kind="crash")

    for path in ("/", "/jobs/1/ranks/0", "/incidents", "/incidents/1", "/hosts", "/jobs/1/metrics"):
        assert "default-src 'self'" in page.goto(path).headers["content-security-policy"]
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
    expect(page.locator("figcaption")).to_have_text(MARKUP)
    expect(page.locator(".annotation-text", has_text="onerror")).to_have_text(MARKUP)
    assert page.errors == []


def test_a_page_says_when_it_has_lost_the_server(server, page):
    page.goto("/")

    server.kill()
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page).to_have_title("Offline: Jobs · rankpulse")
    server.start()

    expect(page.locator("#offline")).to_be_hidden()
    expect(page).to_have_title("Jobs · rankpulse")


def test_a_search_is_not_disturbed_while_it_is_typed(server, page):
    crash(server, "a", "alpha")
    page.goto("/")
    page.get_by_label("Search jobs").fill("bet")
    crash(server, "b", "beta")
    expect(page.locator(".jobs .name")).to_have_count(2)

    page.keyboard.press("Enter")

    expect(page.locator(".jobs .name")).to_have_text(["beta"])


def test_a_missing_job_gets_a_page(page):
    assert page.goto("/jobs/404").status == 404

    expect(page.locator("h1")).to_have_text("There is no job 404")


def test_every_view_works_under_a_path_prefix(server, page, prefixed):
    page.goto(f"{prefixed}/")
    expect(page.locator("main")).to_contain_text(f"--server {prefixed} --")
    crash(server, text="plain")

    page.locator(".jobs .name").click()
    expect(page.locator("#charts svg").first).to_be_visible()
    page.get_by_role("link", name="Incident 1").click()
    page.locator("#verdict").get_by_role("link", name="Rank 0").click()
    expect(page.locator("#charts svg").first).to_be_visible()
    page.get_by_role("link", name="Hosts").click()

    expect(page.locator("tbody th")).to_have_text("plain")
    assert page.errors == []
