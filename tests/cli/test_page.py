"""`explain --html`, in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest
import tensorflow as tf

v1 = tf.compat.v1

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "</script><b id=bold>&amp;{0}"

# What a reader does. Each step notes what is then on the screen.
STEPS = """
const seen = {};
const all = (selector) => [...document.querySelectorAll(selector)];
const boxes = () => all("svg g title").map((title) => title.textContent);
const click = (element) => element.dispatchEvent(new MouseEvent("click"));
const box = (name) => all("svg g").find((g) => g.firstChild.textContent === name);
click(byId("collapse"));
seen.collapsed = boxes();
click(box("layer/"));
seen.opened = boxes();
click(box("layer/squash"));
seen.fused = byId("selection").textContent;
click(all(".open-scopes button")[0]);
seen.closed = boxes();
click(all("#host .link")[0]);
seen.host = byId("selection").textContent;
click(all("#folded .link")[0]);
seen.folded = all("svg .folded.selected").length;
click(byId("expand"));
seen.expanded = boxes();
seen.functions = all("#functions summary").length;
seen.bold = all("b").length;
document.body.textContent = JSON.stringify(seen);
"""


def shown(page):
    """The document, after the browser has run its scripts."""
    if BROWSER is None:
        pytest.skip("there is no chromium")
    flags = "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"
    profile = f"--user-data-dir={page.with_name('profile')}"
    command = [BROWSER, *flags, profile, "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.fixture
def page(cli, write_graph, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [4, 64], "x")
        with tf.name_scope("layer"):
            y = tf.tanh(x * tf.sqrt(tf.range(64.0)) + 1, "squash")
        y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(y)), [0, y])[1]
        tf.strings.upper(tf.as_string(y), "utf-8", name="text")

    path = write_graph(build)
    graph = v1.GraphDef.FromString(path.read_bytes())
    graph.node[-1].name = MARKUP
    path.write_bytes(graph.SerializeToString())
    cli("explain", path, "--html", "page.html")
    return tmp_path / "page.html"


def test_the_page_draws_itself_and_loads_nothing(page):
    assert not re.search(r"\b(src|href)=|url\(|@import", page.read_text())
    document = shown(page)
    assert re.search(r"nodes compiled \([1-9]\d* fused\) · \d+ folded · 1 on the host", document)
    assert "layer/squash (Tanh)</button>" in document
    assert "<rect" in document


def test_a_reader_opens_scopes_and_picks_nodes(page):
    # The page's policy would rightly refuse a second script.
    text = re.sub("<meta http-equiv[^>]*>", "", page.read_text())
    page.write_text(text.replace("</body>", f"<script>{STEPS}</script></body>"))
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown(page), re.S)[1]))
    assert "layer/" in seen["collapsed"]
    assert "layer/squash" in set(seen["opened"]) - set(seen["collapsed"])
    assert seen["closed"] == seen["collapsed"]
    assert re.search(r"fused.*\d [µm]?s", seen["fused"])
    assert "because its op is a host kernel" in seen["host"]
    assert seen["folded"] == 1
    assert seen["functions"] == 3
    assert MARKUP in seen["expanded"]
    assert seen["bold"] == 0


def test_a_call_that_fails_still_gets_its_page(cli, saved, tmp_path):
    cli("explain", saved, "--signature", "checked", "--html", "page.html", status=1)
    assert "The call failed" in (tmp_path / "page.html").read_text()


def test_the_page_does_not_replace_the_model(cli, write_graph):
    path = write_graph(lambda: v1.placeholder(tf.float32, [2]) * 2)
    assert "would change the model" in cli("explain", path, "--html", path, status=1).err
