"""The charts show what was reported, at the step at which it was."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.processes import wait_for
from tests.support.reports import post, report

TRACE = "(plot, name) => plot.data.find(trace => trace.name === name)"


@pytest.fixture
def plot(server, page):
    """The loss of 3,000 steps. It is 2, but 50 at step 1,234 and NaN at step 201."""
    losses = dict.fromkeys(range(3000), 2.0) | {1234: 50.0, 201: "NaN"}
    steps = [{"index": n, "step": n, "metrics": {"loss": loss}} for n, loss in losses.items()]
    state = {"step": 2999, "finite": {"loss": {"through": 2999, "first_bad": 201, "value": "NaN"}}}
    about = {"world": {"size": 1}, "identity": {"groups": []}}
    for first in range(0, 3000, 1000):
        post(server.http, report(0, time.time(), state=state, steps=steps[first:][:1000], **about))
    server.wait_for_incident(kind="nonfinite")
    wait_for(lambda: server.get("jobs/1/metrics")["items"][0]["last_step"][-1] == 2999, "all steps")
    page.goto("/jobs/1/metrics")
    return page.locator("#charts .js-plotly-plot")


def tip_at(plot, step):
    mean = plot.evaluate(TRACE, "mean")
    return dict(zip(mean["x"], mean["text"], strict=True)).get(step)


def drag(page, plot, first, last):
    box = plot.locator(".nsewdrag").first.bounding_box()
    left, right = plot.evaluate(f"plot => [{first}, {last}].map(plot._fullLayout.xaxis.l2p)")
    page.mouse.move(box["x"] + left, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + right, box["y"] + 60, steps=4)
    page.mouse.up()


def test_a_zoom_loads_exact_values_and_rescales(page, plot):
    def highest_shown():
        return plot.evaluate("plot => plot.layout.yaxis.range[1]")

    assert tip_at(plot, 1230) == "steps 1,230-1,234: mean 11.6<br>from 2 to 50"

    drag(page, plot, 1050, 1400)
    wait_for(lambda: tip_at(plot, 1234) == "step 1,234: 50", "the exact value")
    assert highest_shown() >= 50

    page.get_by_label("Steps").fill("2000")
    page.get_by_label("to", exact=True).fill("2100")
    page.keyboard.press("Enter")
    wait_for(lambda: tip_at(plot, 2001) == "step 2,001: 2", "another range")
    assert highest_shown() < 5

    page.reload()
    assert plot.evaluate(TRACE, "mean")["x"] == list(range(2000, 2101))
    plot.locator(".nsewdrag").first.dblclick(force=True)
    wait_for(lambda: tip_at(plot, 0), "all steps")
    assert "steps=" not in page.url and page.errors == []


def test_marks_sit_on_their_step_and_the_values_can_be_had(page, plot):
    assert plot.evaluate(TRACE, "NaN")["x"] == [201]
    marked = plot.evaluate("plot => plot.layout.shapes.map(shape => shape.x0)")
    assert sorted(marked) in ([201], [201, 1234])  # The spike's advisory comes some seconds later.

    page.get_by_label("Log scale").check()
    assert plot.evaluate("plot => plot.layout.yaxis.type") == "log"
    with page.expect_download() as started:
        page.get_by_role("link", name="Download CSV").click()
    assert "loss,1234,50.0,50.0" in started.value.path().read_text()

    page.goto("/jobs/1/ranks/0?steps=1230-1240")
    assert tip_at(plot, 1234) == "step 1,234: 50" and tip_at(plot, 1241) is None
    page.goto("/jobs/1/metrics?steps=5000-")
    expect(page.locator("#charts-loading")).to_have_text("No step is in this range.")
    assert page.errors == []
