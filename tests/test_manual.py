"""The manual is true: its examples run, and what it names exists."""

import re
import runpy
from pathlib import Path

import click
import op_cases
import pytest
from manual import BLOCK, DOCS, ROOT, blocks, code, commands

import headrace
from headrace import cli

README = ROOT / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md")), *ROOT.glob("benchmarks/*.md")]
PAGES += ROOT.glob("examples/*/*.md")
MANUAL = "".join(page.read_text("utf-8") for page in PAGES)

# Their examples need Ray, cc, JAX, a plugin or a port. A test named `test_the_manual` runs each.
RUN_ELSEWHERE = {"batch.md", "c.md", "custom-ops.md", "serving.md", "xla.md"}
EXCERPT = re.compile(r"# (src/\S+\.py)\n(.*)", re.S)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def is_example(language, text):
    is_script = language == "python" and not EXCERPT.match(text)
    return is_script or (language == "sh" and bool(re.search("^headrace ", text, re.M)))


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([p for p in PAGES if p.name not in RUN_ELSEWHERE and any(is_example(*x) for x in blocks(p))])
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    """In order, as one session. A block of text straight after a script is what that prints."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names, found = {}, blocks(page)
    for number, ((language, text), after) in enumerate(zip(found, [*found[1:], ("", "")])):
        if language == "python" and is_example(language, text):
            script = tmp_path / f"example_{number}.py"  # AutoGraph reads a function's source
            script.write_text(text, "utf-8")
            capsys.readouterr()
            exec(compile(text, script, "exec"), names)
            assert after[0] != "text" or capsys.readouterr().out == after[1]
        elif language == "sh":
            for line in (line for line in commands(text) if line[:1] == ["headrace"]):
                with pytest.raises(SystemExit) as stop:
                    cli.main(line[1:])
                assert stop.value.code == 0, line
    for case in names.get("CASES", ()):
        op_cases.check(case, tmp_path)


def test_excerpts_are_in_the_source():
    matches = (EXCERPT.match(text) for page in PAGES for text in code(page, "python"))
    excerpts = [match.groups() for match in matches if match]
    assert excerpts
    assert [path for path, text in excerpts if text not in (ROOT / path).read_text("utf-8")] == []


def test_scripts_have_the_options_that_they_are_given():
    """They take minutes, so they are not run."""
    uses = re.findall(r"python ((?:scripts|benchmarks|examples)/\S+\.py)([^`#\n]*)", MANUAL)
    assert uses
    for script, arguments in uses:
        source = (ROOT / script).read_text("utf-8")
        assert [x for x in re.findall(r"--[\w-]+", arguments) if f'"{x}"' not in source] == []


@each(PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    index = README.read_text("utf-8")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in index] == []


def test_named_files_exist():
    roots = ROOT, *(ROOT / "src/headrace" / x for x in ("", "backends/cpu"))
    named = re.findall(r"`((?:[\w.]+/)+[\w*]+\.py|(?:src|tests)/[\w/]+/)`", MANUAL)
    assert named
    assert [path for path in named if not any(any(root.glob(path)) for root in roots)] == []


def test_every_public_name_is_in_the_manual():
    names = *headrace.__all__, *headrace.data.__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", MANUAL)] == []


def test_every_option_is_in_the_manual():
    context = click.Context(cli.group)
    every = (x for name in cli.COMMANDS for x in cli.group.get_command(context, name).params)
    options = [x.opts for x in every if isinstance(x, click.Option)]
    mentioned = set(re.findall(r"--?[a-z][\w-]*", MANUAL))
    assert [names for names in options if mentioned.isdisjoint(names)] == []


def test_the_environment_variables_are_those_in_the_manual():
    def read_by(folder):
        source = "".join(path.read_text("utf-8") for path in (ROOT / folder).rglob("*.py"))
        return set(re.findall(r'"(HEADRACE_[A-Z_]+)"', source))

    mentioned = set(re.findall(r"HEADRACE_[A-Z_]+", MANUAL))
    assert read_by("src") <= mentioned <= read_by("src") | read_by("tests")


def test_the_page_of_ops_is_current():
    script = runpy.run_path(str(path := ROOT / "scripts" / "generate_op_docs.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run {path}"
