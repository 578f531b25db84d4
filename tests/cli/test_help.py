"""What `--help` shows, and what starting the program or importing the package loads."""

import subprocess
import sys

import pytest
import typer

import robfast
from robfast import cli


def python(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("words", [[], ["--help"], ["--version"]])
def test_the_program_describes_itself_without_torch(words):
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "runpy.run_module('robfast', run_name='__main__')"
    )
    *lines, has_torch = python("-c", code, *words).splitlines()
    assert has_torch == "False"
    expected = {"robfast"} if words == ["--version"] else cli.COMMANDS.keys()
    assert {line.strip("│ ").partition(" ")[0] for line in lines} >= expected


def test_torch_is_imported_before_the_extension(tmp_path):
    """A stand-in for torch, which is quick to import, looks for the extension."""
    (tmp_path / "torch.py").write_text("import sys; print('robfast._core' in sys.modules)")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import robfast._core"
    assert python("-c", code) == "False\n"


@pytest.mark.slow
def test_importing_the_package_alone_gives_its_modules_and_names():
    code = (
        "import robfast; print(robfast.results.curve.Curve.__name__, robfast.kernels.step.__name__)"
        "\nfrom robfast import *; print(evaluate.__name__, tasks.__name__)"
    )
    assert python("-c", code).split() == ["Curve", "step", "evaluate", "robfast.tasks"]


def test_the_package_lists_its_names_and_has_no_others():
    assert {"evaluate", "kernels", "__version__", *robfast.__all__} <= set(dir(robfast))
    with pytest.raises(AttributeError, match="'robfast' has no attribute 'evalute'"):
        _ = robfast.evalute


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_has_every_flag_and_word_whole_in_80_columns(run, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = run(f"{name} --help")
    assert status == 0
    assert cli.COMMANDS[name][1] in " ".join(out.split())
    for parameter in typer.main.get_command(cli.app).commands[name].params:
        flags = [flag for flag in parameter.opts if flag.startswith("-")]
        assert not [word for word in flags + parameter.help.split() if word not in out]


def test_no_option_shows_two_defaults():
    for command in typer.main.get_command(cli.app).commands.values():
        for parameter in command.params:
            if "Default: " in parameter.help:
                assert parameter.default is None or not parameter.show_default, parameter.name
