"""The HTML report, as headless Chromium lays it out."""

import os
import shutil

import pytest

from torchverdict.reasons import Fault
from torchverdict.reporters import html
from torchverdict.results import Choices, Difference, KernelCheck, Misfit
from torchverdict.rundir.directory import REPRO
from torchverdict.verdict import Evidence, Verdict

webdriver = pytest.importorskip("selenium.webdriver")

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)
CONTRASTS = """
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(each => ((each / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const paper = luminance(getComputedStyle(document.body).backgroundColor);
    const inks = (selector, property) => [...document.querySelectorAll(selector)]
        .map(each => luminance(getComputedStyle(each)[property]))
        .map(ink => Math.max(ink / paper, paper / ink));
    return [paper, inks("p, pre, mark, .verdict, .mark-label span", "color"), inks(".chart path:not(.bars)", "stroke")];
"""


@pytest.fixture(scope="module")
def browser():
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*FLAGS.split(), *as_root, "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def open_page(browser, directory, tmp_path):
    def open_page(report, width=1100, scheme="light"):
        (tmp_path / "page.html").write_text(html.render(report, directory))
        screen = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.get((tmp_path / "page.html").as_uri())
        # A refused request or script would be logged.
        assert browser.get_log("browser") == []

    return open_page


def each(browser, selector, expression="each.textContent.trim()"):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(each => {expression})", selector
    )


def boxes(browser, selector):
    return each(browser, selector, "each.getBoundingClientRect().toJSON()")


def test_the_verdict_comes_first_and_then_the_evidence(browser, open_page, report):
    open_page(report)
    assert browser.execute_script("return document.body.innerText").startswith("BUG The compiled program is wrong.")
    assert each(browser, "h3, h4") == [
        "Along the model",
        "Relative error",
        "Inside the tensors",
        "Where the elements differ",
        "Errors against float64",
        "Source",
        "Generated code",
        "Experiments",
        "Workaround",
        "Repro",
        "Loss",
        "Distance from eager's loss",
    ]
    assert each(browser, "mark", "[each.dataset.line, each.textContent.trim()]") == [["10", "x = x + y"]]
    rows = dict(each(browser, ".row", "[...each.children].map(cell => cell.textContent)"))
    assert (rows["Ranks"], rows["Ruled out"]) == ("0, 2", "epilogue_fusion=False.")
    assert "x = torch.ones(4, 8) / 2" in each(browser, "[data-line]")
    assert all(box["width"] > 100 for box in boxes(browser, ".chart path:not(.wrong)"))

    (tensor,), (worst,) = boxes(browser, ".map svg"), boxes(browser, ".map path.d0")
    assert (worst["left"] - tensor["left"]) / tensor["width"] == pytest.approx(2 / 8, abs=0.01)
    assert worst["height"] / tensor["height"] == pytest.approx(2 / 4, abs=0.01)


def test_what_the_judge_checked_is_on_the_page(browser, open_page, report):
    fault = Fault.KERNEL(ops=["aten.gelu"], source=None, outside=41, total=999, dtype="bfloat16", effect=2e-4)
    finding = report.findings[0]
    finding.differences = [Difference.of(Evidence("output[0]", [fault]))]
    finding.kernels, finding.names = KernelCheck(190, 192, 2e-5), {"output[0]": "logits"}
    finding.choices = Choices("argmax", "logits", None, 50, 2, 0.008, 0.03, 17, are_tokens=True)
    open_page(report)
    rows = dict(each(browser, ".row", "[...each.children].map(cell => cell.innerText)"))
    assert rows["Found"].startswith("logits cannot be trusted: a kernel is wrong. The one for aten.gelu stores 41 of")
    assert "190 of the compiled graph's 192 operators, in which a relative fault of about 2e-05" in rows["Resolution"]
    assert "changes in 2 of 50 rows, first at step 17" in rows["Choices"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_curves_stand_out(browser, open_page, report, scheme):
    open_page(report, scheme=scheme)
    paper, texts, curves = browser.execute_script(CONTRASTS)
    assert (paper > 0.5, min(texts) >= 4.5, min(curves) >= 3) == (scheme == "light", True, True)


def test_one_wrong_kernel_of_thousands_shows_on_a_phone(browser, open_page, make_report):
    open_page(make_report(intermediates=5000), width=360)
    (dot,), (mark,) = boxes(browser, "path.wrong"), boxes(browser, "line.mark")
    assert dot["left"] + dot["width"] / 2 == pytest.approx(mark["left"], abs=1)
    assert dot["bottom"] < boxes(browser, "path.allowance")[0]["top"] - 50
    assert each(browser, ".mark-label") == ["model.py:10 in module blocks.1000"]
    assert max(each(browser, "path", "each.getAttribute('d').length")) < 5000
    assert each(browser, "tbody tr:last-child td:first-child") == ["5000"]

    shown = [
        box
        for box in boxes(browser, "text, section > .row > :last-child, .mark-label span, .legend span")
        if box["width"]
    ]
    assert all(box["left"] >= 0 and box["right"] <= 360 and box["height"] >= 11 for box in shown)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_the_wrong_step_stands_out_in_the_plot_and_in_the_table(browser, open_page, report):
    finding = report.findings[0]
    right = [Misfit("forward", f"buf{n}", ["aten.add"], None, Verdict.ROUNDING, 0.0, 3e-6) for n in range(9)]
    wrong = Misfit("forward", "pattern addmm", ["aten.mm"], finding.source, Verdict.BUG, 0.025, 1e-3)
    finding.misfits, finding.analysis = [*right, wrong], None
    open_page(report)
    (dot,), (mark,) = boxes(browser, "path.wrong"), boxes(browser, "line.mark")
    assert dot["left"] + dot["width"] / 2 == pytest.approx(mark["left"], abs=1)
    assert dot["bottom"] < boxes(browser, "path.allowance")[0]["top"]
    assert each(browser, "tr.marked td:nth-child(3)", "each.textContent.trim()") == ["pattern addmm"]


def test_a_lone_intermediate_shows(browser, open_page, make_report):
    open_page(make_report(intermediates=1))
    assert boxes(browser, "path.allowance")[0]["width"] > 100


def test_the_programs_text_stays_text(browser, open_page, report, directory, with_each):
    markup = "</pre></style></title>\"'><img src=x class=planted><script>document.title=1</script>"
    directory.write(REPRO, markup.encode())
    open_page(with_each(report, str, lambda text: text + markup))
    assert each(browser, "img, script, .planted") == []
    for selector in ("header p", "h2", "mark", "summary", "td", ".mark-label", "figcaption", "[data-line]"):
        assert any(markup in text for text in each(browser, selector)), selector
