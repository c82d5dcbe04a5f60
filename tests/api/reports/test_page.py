import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import trivium
from tests import inspecting
from tests.graphs import perceptron
from trivium.reports import page

NAMES = [
    "</script><script>document.body.remove()</script>",
    "<img src=x onerror=document.body.remove()>",
    "<!--<script>",
    "$title ${script} \"'&amp;\\",
    "__proto__",
]
TITLE = "</title><b>model</b>"


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), {}
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.setdefault(self.tags[-1] if self.tags else "", []).append(data)


@pytest.fixture
def source(made_up):
    made_up().refused = {NAMES[1]}
    model = perceptron()
    for node, name in zip(model.graph.node, NAMES, strict=False):
        node.name = name
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = NAMES[0]
    graph = trivium.compile(model, devices=["onnxruntime", "madeup"], prefer="gpu", budget=0)
    return page.render(inspecting.explanation(graph), TITLE)


def test_names_stay_data_and_nothing_is_fetched(source):
    document = Document(source)
    assert document.tags.count("script") == 2 and not {"img", "b", "link"} & set(document.tags)
    assert not {"src", "href"} & document.attributes and not re.search(r"https?:|url\(|@import", source)
    assert document.texts["h1"][0] == TITLE
    operations = json.loads(document.texts["script"][0])["operations"]
    assert [row["name"] for row in operations[: len(NAMES)]] == NAMES


def test_a_browser_shows_names_as_text(source, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on the path")
    (tmp_path / "page.html").write_text(source, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    built = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, encoding="utf-8", check=True
    )
    document = Document(built.stdout)
    assert set(NAMES) <= set(document.texts["code"]) and "img" not in document.tags
    assert document.texts["output"][0] == "9 of 9"
