import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from tensorfold.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_parse(name):
    shown = CliRunner().invoke(app, [*name.split(), "--help"]).stdout
    examples = re.findall(r"^    (?:.*\| )?tfrank (\w+)(.*?)(?: \|.*|  .*)?$", shown.partition("Example")[2], re.M)
    assert examples
    for command, arguments in examples:
        assert name in ("", command)
        if "--help" not in arguments:
            COMMANDS[command].make_context(command, shlex.split(arguments))
