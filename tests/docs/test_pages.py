"""Static checks of the manual. test_snippets.py executes its code."""

import ast
import json
import re
import shutil
import tomllib

import pytest

from tests.docs.pages import (
    DOCS_PAGES,
    MANUAL_PAGES,
    NOTEBOOK,
    README,
    ROOT,
    get_declared_filename,
    parse_wfm_commands,
    read_code_blocks,
    read_prose,
    split_shell_lines,
)
from wfm_jax.cli.arguments import make_parser
from wfm_jax.recipes import load_recipe

PROJECT_PAGES = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
EXPERIMENT_PAGES = sorted(ROOT.glob("experiments/*/README.md"))
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
ARCHITECTURE_PAGE = ROOT / "docs" / "architecture.md"
PACKAGE_DIRECTORY = ROOT / "wfm_jax"
PARSER = make_parser()


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def validate_command(arguments):
    """Parse a `wfm` command, and load its recipe with its `--set` overrides."""
    options = vars(PARSER.parse_args(arguments))
    if options["command"] == "jobset":
        validate_command(options["words"])
    elif "recipe" in options:
        load_recipe(options["recipe"], options.get("set"))


def find_commands(page):
    """Return the argument list of each complete `wfm` command in a page or an example file."""
    if page.suffix == ".py":
        docstring = ast.get_docstring(ast.parse(page.read_text("utf-8")))
        scripts = re.findall(r"^wfm .*", docstring, re.MULTILINE)
    else:
        scripts = [code for language, code in read_code_blocks(page) if language == "sh"]
        inline_commands = re.findall(r"`(wfm [^`]*)`", read_prose(page))
        # An inline command without --out is only a fragment.
        scripts += [command for command in inline_commands if "--out" in command]
    commands = []
    for script in scripts:
        for line in split_shell_lines(script.replace("RECIPE", "lsm2")):
            commands += parse_wfm_commands(line)
    return commands


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The usage lines of the generated command reference hold placeholders, not real arguments.
@parametrize_pages([page for page in (*MANUAL_PAGES, *EXAMPLES) if page.name != "commands.md"])
def test_commands_parse_and_use_existing_recipes_and_keys(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for _, code in read_code_blocks(page):
        if filename := get_declared_filename(code):
            (tmp_path / filename).write_text(code)
    commands = find_commands(page)
    for arguments in commands:
        validate_command(arguments)
    command_lines = re.findall(r"^wfm \w", page.read_text("utf-8"), re.MULTILINE)
    assert len(commands) >= len(command_lines)


@pytest.mark.parametrize(
    "shell_line",
    [
        "wfm pretrain lsm2 --data d --output r",
        "wfm pretrain lsm3 --data d --out r",
        'gcloud ssh wfm --command "cd x && env/bin/wfm plan lsm2 --chip v4 --chips 8 --set a=1"',
    ],
)
def test_an_invalid_command_fails_validation(shell_line):
    (arguments,) = parse_wfm_commands(shell_line)
    with pytest.raises((SystemExit, ValueError)):
        validate_command(arguments)


@parametrize_pages([*MANUAL_PAGES, NOTEBOOK])
def test_code_blocks_have_valid_syntax(page):
    for language, code in read_code_blocks(page):
        if language == "python":
            compile(code, page.name, "exec")
        elif language == "toml":
            tomllib.loads(code)
        else:
            assert language in ("sh", "text")


@parametrize_pages([*MANUAL_PAGES, *PROJECT_PAGES, *EXPERIMENT_PAGES, NOTEBOOK])
def test_links_and_anchors_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    assert not broken_links


def test_the_readme_links_to_every_page():
    readme = README.read_text("utf-8")
    assert [page.name for page in DOCS_PAGES if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_page_lists_every_package():
    prose = read_prose(ARCHITECTURE_PAGE)
    directories = [path.parent for path in PACKAGE_DIRECTORY.glob("*/**/__init__.py")]
    packages = [directory.relative_to(PACKAGE_DIRECTORY).as_posix() for directory in directories]
    assert [package for package in packages if f"`{package}/`" not in prose] == []


def test_the_architecture_page_names_existing_code():
    """A reference has the form `path/module.py` or `path/module.py:Class.method`."""
    references = re.findall(r"`([\w/]+/\w+\.py)(?::([\w.]+))?`", read_prose(ARCHITECTURE_PAGE))
    assert references
    for relative_path, qualified_name in references:
        node = ast.parse((PACKAGE_DIRECTORY / relative_path).read_text("utf-8"))
        for name in filter(None, qualified_name.split(".")):
            children = {getattr(child, "name", None): child for child in node.body}
            assert name in children, f"{relative_path} does not define {qualified_name}"
            node = children[name]


def test_the_notebook_has_no_stored_outputs():
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
