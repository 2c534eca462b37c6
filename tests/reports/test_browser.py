"""Every kind of report in Chromium, at the screen sizes of a laptop and a phone."""

import shutil
from pathlib import Path

import pytest

from tests.reports.pages import REPORT_KINDS, ParsedPage

pytestmark = pytest.mark.slow
SCREENS = {
    "laptop": {"viewport": {"width": 1366, "height": 768}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
}
# The DOM does not expose the elements of an <img>, so each SVG is inlined at its displayed size.
MEASURE_FIGURE_TEXTS = """() => [...document.images].flatMap(image => {
    const container = document.body.appendChild(document.createElement("div"));
    container.innerHTML = atob(image.currentSrc.split(",")[1]).replace(/[\\x80-\\xff]+/g, "W");
    const svg = container.querySelector("svg");
    Object.assign(svg.style, {width: `${image.width}px`, height: `${image.height}px`});
    const frame = svg.getBoundingClientRect(), scale = image.width / svg.viewBox.baseVal.width;
    const texts = [...svg.querySelectorAll("text")].map(text => {
        const box = text.getBoundingClientRect();
        return {
            text: text.textContent,
            fontPixels: parseFloat(getComputedStyle(text).fontSize) * scale,
            overflow: Math.max(frame.left - box.left, box.right - frame.right,
                               frame.top - box.top, box.bottom - frame.bottom),
        };
    });
    container.remove();
    return texts;
})"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    candidates = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    executable = next(filter(None, candidates), None)
    if not executable:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture
def tab(browser, screen):
    with browser.new_context(offline=True, **SCREENS[screen]) as context:
        yield context.new_page()


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("kind", REPORT_KINDS)
def test_page_fits_the_screen_makes_no_request_and_downloads_its_plots(tab, reports, kind, screen):
    path = reports[kind].path
    request_urls = []
    console_messages = []
    tab.on("request", lambda request: request_urls.append(request.url))
    tab.on("console", lambda message: console_messages.append(message.text))
    tab.on("pageerror", console_messages.append)
    tab.goto(path.as_uri())

    width = SCREENS[screen]["viewport"]["width"]
    assert tab.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [width, width]
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    texts = tab.evaluate(MEASURE_FIGURE_TEXTS)
    assert texts
    assert not [text for text in texts if text["fontPixels"] < 9 or text["overflow"] > 2]

    downloads = []
    for link in tab.locator("a").all():
        with tab.expect_download() as event:
            link.click()
        downloads.append((event.value.suggested_filename, Path(event.value.path()).read_bytes()))
        tab.wait_for_timeout(120)  # Chromium drops downloads beyond ten per second
    assert downloads == ParsedPage(path).get_downloads("")
    assert len([url for url in request_urls if not url.startswith("data:")]) == 1
    assert not console_messages
