"""Quantizes large language models.

Each function but `load` is one of the commands. Its options are that command's flags, with underscores for dashes, and
it returns what the command prints with --json, or raises Error. `quiet=True` shows no progress.
"""

from typing import Any

from omniq._call import call as _call
from omniq._errors import Error
from omniq._flags import Option, PathName
from omniq._library import Command as _Command
from omniq._library import library as _library
from omniq._texts import Texts
from omniq._transformers import load

__all__ = ["Error", "Option", "PathName", "Texts", "calibrate", "evaluate", "export", "load", "sweep"]
__version__: str = _library.oq_version().decode()


def calibrate(
    model: PathName, output: PathName | None = None, *, calib: Texts | None = None, **options: Option
) -> dict[str, Any]:
    """Quantizes `model`, a directory or a hub name, into `output`, a directory or a .gguf file, and gives the report.

    `calib` is a path, a hub data set's name or a list of those; a list of strings, chats or records; an array of ids;
    or a data set. After a KeyboardInterrupt the same call resumes. Only a dry run needs no output.
    """
    return _call(_Command.CALIBRATE, {"calib": calib}, model=model, output=output, **options)


def evaluate(model: PathName, *, text: Texts | None = None, **options: Option) -> dict[str, Any]:
    """Scores `model` on `text`, which is given as `calib` is, or continues a `prompt`. `reference` is the original."""
    return _call(_Command.EVAL, {"text": text}, model=model, **options)


def export(model: PathName, output: PathName, **options: Option) -> dict[str, Any]:
    """Rewrites an output of `calibrate` in another `format`, with the same codes."""
    return _call(_Command.EXPORT, {}, model=model, output=output, **options)


def sweep(
    model: PathName, output: PathName, *, calib: Texts | None = None, text: Texts | None = None, **options: Option
) -> dict[str, Any]:
    """Quantizes and scores `model` at every combination of lists such as `wbits=[3, 4]`.

    `pandas.DataFrame(result["points"])` has a row for each. If some points fail, the Error has the `result`.
    """
    return _call(_Command.SWEEP, {"calib": calib, "text": text}, model=model, output=output, **options)
