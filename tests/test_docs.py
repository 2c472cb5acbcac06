"""Each page's `python` blocks, and the `hapi-probe` lines of its `bash` blocks, run in order."""

import re
import shlex

import pytest

from tests.support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page):
    pieces = []
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            pieces.append(code)
            continue
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[:1] == ["hapi-probe"] and words[1] != "board":  # a server does not return
                command = f"[__import__('sys').executable, '-m', 'hapi_probe', *{words[1:]!r}]"
                pieces.append(f"__import__('subprocess').run({command}, check=True)\n")
    return "".join(pieces)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    with open("page.py", "w", encoding="utf-8") as script:
        script.write(script_of(page))
    run_python("import runpy; runpy.run_path('page.py', run_name='__main__')")


@pytest.mark.fast
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
    assert [link for link, _ in links if not (page.parent / link).exists()] == []
    for link, anchor in (pair for pair in links if pair[1]):
        target = (page.parent / link if link else page).read_text(encoding="utf-8")
        titles = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
