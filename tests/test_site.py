"""`make docs` gives a site that is whole, needs no network, and shows what a code host shows."""

import os
import re
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from programs import python

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.ids, self.links, self.loads = set(), set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.ids.add(value)
            elif name in ("href", "src"):
                (self.links if tag == "a" else self.loads).add(value)


def build(root, out):
    return python("-m", "mkdocs", "build", "--site-dir", out, cwd=root)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    done = build(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def pages(site):
    """404.html is left out, since only a web server shows it."""
    return {p: Page(p.read_text()) for p in site.rglob("*.html") if p.name != "404.html"}


def test_every_link_leads_to_a_file_and_an_anchor_and_nothing_remote_is_loaded(site, pages):
    for path, page in pages.items():
        assert [load for load in page.loads if urlsplit(load).netloc] == [], path
        for link in map(urlsplit, page.links | page.loads):
            if not link.scheme:
                target = Path(os.path.normpath(path.parent / unquote(link.path or path.name)))
                assert target.is_file() and target.is_relative_to(site), (path, link)
                assert not link.fragment or unquote(link.fragment) in pages[target].ids, link
    for sheet in site.rglob("*.css"):
        assert not re.search(r"@import|url\(['\"]?(https?:)?//", sheet.read_text()), sheet


def test_links_to_code_lead_to_pages_that_show_it(site, pages):
    assert "source/examples/task.py.html" in pages[site / "extending.html"].links
    assert "fedprox.py.html" in {
        link.rpartition("/")[2] for link in pages[site / "source/hpcfl/algorithms.html"].links
    }
    assert "Focal" in (site / "source/examples/task.py.html").read_text()


def test_the_api_reference_has_exactly_the_public_names(site, pages):
    promised = re.findall(r"^python ([\w.]+)", (ROOT / "tests/public.txt").read_text(), re.M)
    shown = {name for name in pages[site / "api.html"].ids if name.startswith("hpcfl.")}
    assert shown == set(promised), "list each public class and function in docs/api.md"


def test_lists_tables_and_code_come_out_as_on_a_code_host(site):
    """mkdocs' Markdown is stricter: it needs a blank line before a list, and four spaces in one."""

    def blocks(html):
        return Counter(re.findall(r"<(li|ul|ol|tr|pre)\b", html))

    sources = {site / "index.html": ROOT / "README.md"}
    for source in {*(ROOT / "docs").rglob("*.md")} - {ROOT / "docs/api.md"}:
        sources[site / source.relative_to(ROOT / "docs").with_suffix(".html")] = source
    for page, source in sources.items():
        article = re.search(r"<article.*</article>", page.read_text(), re.S)[0]
        on_a_code_host = MarkdownIt().enable("table").render(source.read_text())
        assert blocks(article) == blocks(on_a_code_host), source
        assert "\\|" not in re.sub(r"<pre.*?</pre>", "", article, flags=re.S), source


@pytest.mark.thorough
def test_each_kind_of_broken_page_fails_the_build(tmp_path):
    for name in ("docs", "examples", "hpcfl", "slurm", "benchmarks", "data_prep"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, tmp_path)
    links = "[a](gone.md) [b](data.md#lost) [c](../examples/missing.py) [d](../README.md#absent)"
    (tmp_path / "docs/unlisted.md").write_text(links)
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode == 1 and "Aborted with 5 warnings" in done.stdout + done.stderr
    for fault in ("gone.md", "#lost", "missing.py", "#absent", "- unlisted.md"):
        assert fault in done.stderr


SEARCHER = """<script src="theme/search-worker.js"></script>
<script src="search/search_index.js"></script><script>
const worker = new Worker("WORKER");
worker.onmessage = ({data}) => data.type === 1
  ? worker.postMessage({type: 2, data: "lognormal"})
  : console.log("found", data.data.items.flat().map(item => item.location).join(" "));
worker.postMessage({type: 0, data: {...__index, options: {}}});
</script>"""


@pytest.mark.thorough
def test_a_browser_can_search_the_site_from_the_disk(site, pages, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    assert "theme/search-worker.js" in pages[site / "index.html"].loads
    (worker,) = site.glob("assets/javascripts/workers/search*.js")
    (page := site / "searcher.htm").write_text(SEARCHER.replace("WORKER", worker.as_uri()))
    flags = [
        *("--headless", "--disable-gpu", "--disable-background-networking"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"),
        f"--user-data-dir={tmp_path}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    command = ["timeout", "120", chromium, *flags, page.as_uri()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        first = next((line for line in browser.stderr if ":CONSOLE" in line), "")
        browser.terminate()
    assert "data.html#partitions" in first
