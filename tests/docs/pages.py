"""The pages of the manual, and parsers for the code in them."""

import json
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS_PAGES = sorted(ROOT.glob("docs/*.md"))
MANUAL_PAGES = [README, *DOCS_PAGES]
NOTEBOOK = ROOT / "examples" / "ppg.ipynb"
_CODE_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    """Return `(language, code)` for each code block of a Markdown page or a notebook."""
    text = page.read_text("utf-8")
    if page.suffix != ".ipynb":
        return _CODE_FENCE.findall(text)
    code_cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    return [("python", "".join(cell["source"])) for cell in code_cells]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return _CODE_FENCE.sub("", page.read_text("utf-8"))


def split_shell_lines(script):
    """Yield the logical lines of `script`, joining continuations and multi-line quotes."""
    logical_line = ""
    for line in script.replace("\\\n", " ").splitlines():
        logical_line += f" {line}"
        if logical_line.count('"') % 2 == 0:
            if logical_line.strip():
                yield logical_line.strip()
            logical_line = ""


def parse_wfm_commands(shell_line):
    """Return the argument list of each `wfm` command in `shell_line`.

    This includes commands inside a quoted string, such as the remote command of `gcloud ... ssh`.
    """
    commands = []
    is_in_command = False
    bare_name_is_command = not shell_line.startswith("gcloud")  # there, `wfm` names the TPU VM
    for word in shlex.split(shell_line, comments=True):
        if "wfm " in word:
            commands += parse_wfm_commands(word.partition("&&")[2] or word)
        elif word in ("&&", "|"):
            is_in_command = False
        elif is_in_command:
            commands[-1].append(word)
        elif word.endswith("bin/wfm") or (word == "wfm" and bare_name_is_command):
            commands.append([])
            is_in_command = True
    return commands


def get_declared_filename(code):
    """Return the filename in a first line such as `# study.py`, or None if `code` has none."""
    match = re.match(r"# (\w+\.(?:py|toml))\n", code)
    return match[1] if match else None
