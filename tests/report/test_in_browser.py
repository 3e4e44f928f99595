import pytest
from selenium.webdriver.support.ui import WebDriverWait

from rkmix.api.report import report
from rkmix.core.formats import save_record
from rkmix.search.budget import Budget
from tests.support.browser import chromium
from tests.support.made_up_run import FP32, analysis, write_run

TAG = '</script><img src=x onerror="window.ran=1"><b>bold</b>&amp;%{y}'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def show(browser, folder, names, budget=None, **options):
    run, pick = write_run(folder, names, **options)
    save_record(run.path / "analysis.json", analysis(names, options.get("name", "model")))
    browser.get(report(run.path, budget=budget).path.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert count(browser, ".chart") == count(browser, ".chart .cartesianlayer") >= 7
    return pick


def count(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def text(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent).join()"
    return browser.execute_script(script, selector)


def hover(browser, section, curve, point):
    browser.execute_script(
        "Plotly.Fx.hover(document.querySelector(arguments[0]), [arguments[1]])",
        f"{section} .chart",
        {"curveNumber": curve, "pointNumber": point},
    )
    return WebDriverWait(browser, 60).until(lambda _: text(browser, f"{section} .hovertext"))


def test_the_page_answers_first_and_keeps_names_as_text(browser, tmp_path):
    names = ["input", TAG, *(f"layer{i}" for i in range(8))]
    budget = Budget(max_latency=50, max_drop=1)
    pick = show(browser, tmp_path, names, budget, measured=True, name=TAG, error=TAG)
    assert f"Variant {pick} is the fastest" in text(browser, "#answer")
    assert text(browser, ".cards:first-of-type h3") == "Pick,Plain INT8,Plain FP16,FP32"

    assert count(browser, "img") == 0 and browser.execute_script("return window.ran") is None
    for place in (
        "h1",
        "#graph title",
        "#loss td",
        "#causes",
        "#layers td",
        "#samples td",
        "#trials",
    ):
        assert TAG in text(browser, place), place
    assert TAG in hover(browser, "#loss", 1, 0)
    assert TAG in hover(browser, "#layers", 1, 1)

    assert "Budget: a drop of 1" in text(browser, "#front") and count(browser, "#front .errorbar")
    assert "Budget: 50 ms" in text(browser, "#front .shape-label-text")
    assert "(board)" in hover(browser, "#front", 0, 1)
    lowest = "return document.querySelector('#front .chart').layout.yaxis.range[0]"
    assert browser.execute_script(lowest) > FP32 - 30
    browser.find_elements("css selector", ".updatemenu-button")[-1].click()
    WebDriverWait(browser, 60).until(lambda _: browser.execute_script(lowest) < FP32 - 30)


def test_two_thousand_layers(browser, tmp_path):
    show(browser, tmp_path, [f"/block.{i}/Conv_output_0" for i in range(2000)])
    # At this depth five lifted layers cost under 1%, so they are the pick. One feeds a skip.
    assert count(browser, ".graph rect") == 2000 and count(browser, ".graph .cut") == 3
    assert count(browser, "#layers details tr") == 2001
    page = browser.execute_script("const e = document.body; return [e.scrollWidth, e.scrollHeight]")
    assert page[0] <= 1160 and page[1] < 9000
