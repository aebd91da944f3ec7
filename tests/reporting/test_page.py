"""Pages, in a real browser."""

import pytest

from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.layout import fidelity_page
from kuaisim.reporting.page import Bullets, Chart, Charts, Heading, Series, render
from kuaisim.reporting.tables import Table

NAME = '</script><b id="x">é & co</b>'


def opened(browser, tmp_path, html):
    """The page, once it has drawn with no error and no request."""
    (file := tmp_path / "page.html").write_bytes(html.encode())
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: faults.append(request.url))
    page.goto(file.as_uri())
    page.wait_for_selector(".main-svg")
    assert faults == [file.as_uri()]
    return page


@pytest.mark.every_commit
def test_users_text_stays_text(browser, tmp_path):
    chart = Chart(NAME, "x", "y", [Series(NAME, [NAME], [1], "bars")])
    parts = [NAME, Heading(NAME), Bullets([NAME]), Table([NAME], [[NAME]], NAME), Charts([chart])]
    page = opened(browser, tmp_path, render(NAME, parts))
    for place in ("h1", "p", "h2", "li", "caption", "th", "td", ".legend", ".gtitle", ".xtick"):
        assert page.locator(place).text_content().strip() == NAME
    assert page.locator("#x").count() == 0


@pytest.mark.every_commit
def test_the_fidelity_page_draws_every_plot_offline(browser, tmp_path, recurrent):
    """Only a model whose users change has the plots of drift."""
    page = opened(browser, tmp_path, fidelity_page(Evidence.of(recurrent)))
    titles = page.locator(".gtitle").all_text_contents()
    assert titles == [*recurrent.behaviours * 2, "Session length", "Return day"]
    assert f"{recurrent.fit_report['auc']['is_click']:.3f} / " in " ".join(
        page.locator("table").all_inner_texts()
    )


@pytest.mark.parametrize("width", [400, 760, 1400])
def test_no_toolbar_covers_a_charts_title(browser, tmp_path, simulator, width):
    page = opened(browser, tmp_path, fidelity_page(Evidence.of(simulator)))
    page.set_viewport_size({"width": width, "height": 900})
    page.reload()
    page.wait_for_selector(".main-svg")
    charts = page.locator(".js-plotly-plot").all()
    assert charts
    for chart in charts:
        toolbar, title = (chart.locator(part).bounding_box() for part in (".modebar", ".gtitle"))
        assert toolbar["y"] + toolbar["height"] <= title["y"]
