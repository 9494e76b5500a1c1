"""Reading a report in the browser, as its user does."""

import re

import pytest

_WALK = """async (chart) => {
    const press = async (key) => chart.dispatchEvent(new KeyboardEvent("keydown", {key}));
    const texts = [];
    for (await press("Home"); ; await press("ArrowRight")) {
        const text = chart.querySelector(".readout").innerText;
        if (text === texts.at(-1)) return texts;
        texts.push(text);
    }
}"""
_AFTER_RESIZING = """async (width) => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    while (innerWidth !== width) await frame();
    await frame();
    await frame();
}"""
_SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter((element) => element.innerText?.trim() && element.checkVisibility())
    .map((element) => parseFloat(getComputedStyle(element).fontSize)))"""


def chart_of(page, title):
    return page.locator(f".chart[aria-label='{title}']")


def readouts(page, title):
    """What the chart says at each of its points, from left to right."""
    return chart_of(page, title).evaluate(_WALK)


def curve(page, title, name):
    """The values of one curve by step, from a chart that joins none."""
    pattern = rf"^\w+ ([\d,.]+)$.*^{re.escape(name)}: (\S+)$"
    found = (re.search(pattern, text, re.DOTALL | re.MULTILINE) for text in readouts(page, title))
    return {number(match[1]): number(match[2]) for match in found if match}


def number(text):
    return float(text.replace(",", "").removesuffix("%"))


def as_shown(metrics, key):
    return pytest.approx({line["step"]: line[key] for line in metrics if key in line}, rel=1e-4)


def place_of(page, title, step, end):
    """Where a step lies on the screen, in a chart that shows all steps up to `end`."""
    plot = chart_of(page, title).locator(".u-over")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + box["width"] * step / end, box["y"] + box["height"] / 2


def changes_in(page):
    steps, texts = (page.locator(f"#changes {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return [f"{step}: {text}" for step, text in zip(steps, texts, strict=True)]


def assert_fits_phones(page):
    for width in (390, 320):
        page.set_viewport_size({"width": width, "height": 700})
        page.evaluate(_AFTER_RESIZING, width)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(_SMALLEST_TEXT) >= 11
        # A canvas that is shown smaller than it was drawn would shrink its labels.
        for canvas in page.locator(".chart canvas").all():
            assert canvas.evaluate("c => c.width / devicePixelRatio - c.clientWidth") == 0
