import re
import runpy
from pathlib import Path

import hpcfl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def test_the_options_page_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs" / "write_options.py"))["page"]()
    assert page == (ROOT / "docs" / "options.md").read_text(), "run docs/write_options.py"


def test_links_between_pages_lead_somewhere():
    links = [(p, to) for p in PAGES for to in re.findall(r"\]\((?!http)([^)#]+)", p.read_text())]
    assert links
    assert not [(page.name, to) for page, to in links if not (page.parent / to).exists()]


def test_the_config_and_the_code_in_running_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(block("running.md", "toml"))
    assert hpcfl.run("mine.toml", "engine.threads=1", out="mine").status == "finished"
    names = {}
    exec(block("running.md", "python").replace('"demo",', '"demo", "engine.threads=1",'), names)
    assert names["again"].config["finetune"]["shots"] == 5
