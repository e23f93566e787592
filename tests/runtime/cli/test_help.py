import pytest
from typer.main import get_command
from typer.testing import CliRunner

from cake_runtime.__main__ import _commands

COMMANDS = get_command(_commands()).commands


def flags(name):
    return {flag for option in COMMANDS[name].params for flag in option.opts if flag[0] == "-"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_visible_option_has_a_help_text(name):
    assert [each.name for each in COMMANDS[name].params if not (each.help or each.hidden)] == []


def test_options_are_listed_under_the_title_of_their_section():
    text = CliRunner().invoke(_commands(), ["serve", "--help"]).stdout
    sections = {section.partition(":")[0]: section for section in text.split("\n\n")}
    assert "--api-key" in sections["Security"] and "--api-key" not in sections["Options"]
    assert "--exit-with-parent" not in text


def test_master_takes_the_options_of_serve():
    assert flags("master") - flags("serve") == {"--model"}
    on_demand = {"--idle-seconds", "--wait-seconds"}
    assert flags("serve") - flags("master") == {
        "--filename",
        "-f",
        "--exit-with-parent",
        "--placement",
        *on_demand,
    }
