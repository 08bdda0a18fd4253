import html
import json
import os
import re
import shutil
import subprocess

import matplotlib
import pytest

from dlarun.reporting.html import render_html
from dlarun.reporting.text import printable
from tests.reporting.made_up import HOSTILE, SPLIT, awkward, every_study, results, row

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
# The report allows no script, so a page around it measures it, at a desktop's width and at a phone's.
OBSERVER = """<!doctype html><body>
<iframe src="report.html" width="1200" height="800"></iframe>
<iframe src="report.html" width="390" height="800"></iframe>
<script>onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const inside = (a, b) => a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1;
  const box = element => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({
    headings: all("h2").map(heading => heading.textContent),
    fetched: frames[0].performance.getEntriesByType("resource").length,
    active: all("script, img, link, iframe, [onerror]").length,
    deadLinks: all("a").filter(link => !page.querySelector(link.hash)).length,
    overflows: [0, 1].map(i => frames[i].document.documentElement.scrollWidth > frames[i].innerWidth),
    background: frames[0].getComputedStyle(page.querySelector("section")).backgroundColor,
    plots: all("figure").map(figure => ({
      caption: figure.querySelector("figcaption").textContent,
      height: box(figure.querySelector("svg")).height,
      text: figure.querySelector("svg").textContent,
      clipped: [...figure.querySelectorAll("text")]
        .filter(text => !inside(box(text), box(figure.querySelector("svg")))).map(text => text.textContent),
    })),
  });
}</script>"""


def in_browser(page, folder):
    if not BROWSER:
        pytest.skip("needs Chromium")
    (folder / "report.html").write_text(page, "utf-8")
    (folder / "observer.html").write_text(OBSERVER)
    options = ["--headless", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    if os.geteuid() == 0:  # root cannot use the sandbox
        options.append("--no-sandbox")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        BROWSER,
        *options,
        *offline,
        f"--user-data-dir={folder}/profile",
        (folder / "observer.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


def test_page_of_every_study_in_a_browser(tmp_path):
    seen = in_browser(render_html([results(*every_study(emulated=True), **SPLIT)]), tmp_path)
    assert seen["headings"][0] == "Verdicts"
    assert (seen["fetched"], seen["active"], seen["deadLinks"]) == (0, 0, 0)
    assert seen["overflows"] == [False, False]
    assert seen["background"] == "rgb(255, 255, 255)"
    kinds = [plot["caption"].split()[0] for plot in seen["plots"]]
    assert kinds == ["Latency", "Stages", "Stages", "Cold-start", "Timeline", "Latency", "Placement"]
    for plot in seen["plots"]:
        assert plot["height"] > 100
        assert "(emulated)" in plot["text"]
        assert plot["clipped"] == []


def test_hostile_names_stay_text_in_a_browser(tmp_path):
    seen = in_browser(render_html([awkward(), awkward()]), tmp_path)
    assert seen["active"] == 0
    assert f"{printable(HOSTILE)}: placement" in seen["headings"]
    assert any("$\\frac{$" in plot["text"] for plot in seen["plots"])
    assert not any("standalone" in plot["text"] for plot in seen["plots"])


def test_page_names_no_outside_resource_and_no_failed_time():
    page = render_html([awkward()])
    assert not re.search(r'<(script|img|link)|(src|href)="(?!#)|url\((?!#)|@import|\x1b|7,777|6,666', page)
    assert "this machine has no GPU" in page


def test_page_does_not_grow_with_samples_or_depend_on_the_users_style():
    few, many = (results(row("hybrid", 900, samples=count)) for count in (300, 30_000))
    page = render_html([few])
    assert len(render_html([many])) < 1.2 * len(page)
    with matplotlib.rc_context({"text.usetex": True}):
        assert render_html([few]) == page
        assert matplotlib.rcParams["text.usetex"]
