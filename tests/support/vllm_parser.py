"""Gives command lines to vLLM's own parser, in place of starting an engine.

Only the `vllm` command knows the engine's Python, so this file runs there as `sitecustomize`.
"""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path


def parse(command, folder, lines, env):
    """Each flag's spellings, and for each line the parsed values or, as a string, the error."""
    shutil.copy(__file__, folder / "sitecustomize.py")
    (folder / "lines.json").write_text(json.dumps(lines))
    env = os.environ | env | {"PYTHONPATH": str(folder)}
    subprocess.run([command], env=env, check=True, timeout=600)
    return json.loads((folder / "parsed.json").read_text())


def _answer(folder):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message):
        raise ValueError(message)

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    own = serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parser.error = own.error = refuse

    def parsed(words):
        try:
            serve.validate(values := parser.parse_args(words))
        except (ValueError, TypeError) as error:
            return str(error)
        return vars(values)

    lines = json.loads((folder / "lines.json").read_text())
    answer = {
        "flags": [action.option_strings for action in own._actions if action.option_strings],
        "lines": {name: parsed(words) for name, words in lines.items()},
    }
    text = json.dumps(answer, default=lambda value: getattr(value, "__dict__", str(value)))
    (folder / "parsed.json").write_text(text)


if __name__ == "sitecustomize" and find_spec("vllm"):
    del os.environ["PYTHONPATH"]  # or each Python that an import starts would do the same
    _answer(Path(__file__).parent)
    os._exit(0)
