"""The command line's grammar. It imports nothing heavy, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from hapi_probe._version import __version__
from hapi_probe.errors import OptionError
from hapi_probe.text import closest

# As in hapi_probe.record, which imports NumPy.
MODES = ("train", "eval", "predict")
KINDS = ("outputs", "inputs", "gradients", "weights", "weight_gradients")
PLOTS = ("distribution", "maps", "curves")
_RUN = "a run's folder or URL"
_NUMBERS = "as 0,50,100 or 0:100 (without 100) or 0:100:10 or 0-100 (with it)"


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises OptionError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    given = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = _grammar()
    if not given or given[0] not in commands:
        if given and not given[0].startswith("-"):
            parser.error(f"There is no command '{given[0]}'. {closest(given[0], commands)}")
        parser.parse_known_args(given[:1])  # --help and --version end here
        parser.error(f"Give a command first: {', '.join(commands)}")
    command = commands[given[0]]
    # Intermixed, so that a layer's name may follow an option.
    options, unknown = command.parse_known_intermixed_args(given[1:])
    if unknown and unknown[0].startswith("-"):
        known = dict.fromkeys(re.findall(r"--\w[\w-]*", command.format_help()))
        command.error(f"There is no option {unknown[0]}. {closest(unknown[0], known)}")
    if unknown:
        command.error(f"There is one argument too many: '{unknown[0]}'")
    options.command = given[0]
    return options


def _grammar() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="hapi-probe",
        description="Look at the runs that a Probe recorded, and check data before training.",
        epilog="Exit status: 0 fine; 1 a difference or a fault was found; 2 a wrong call or an "
        "unreadable run.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for name, purpose, add_arguments in (
        ("ls", "list the runs in a folder", _ls),
        ("show", "a run's status, metrics, time, findings and layers", _show),
        ("export", "write a series or the metrics to .npy, .npz, .csv or .zarr", _export),
        ("plot", "draw distributions, feature maps or curves to a PNG", _plot),
        ("diff", "the first step and layer at which two runs diverge", _diff),
        ("board", "serve runs in VisualDL on 127.0.0.1", _board),
        ("check", "check a dataset or a loader, as a Probe does before training", _check),
    ):
        command = subparsers.add_parser(name, help=purpose, description=purpose)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="report as JSON")
    return parser, dict(subparsers.choices)


def _ls(parser: _Parser) -> None:
    parser.add_argument(
        "runs", nargs="*", default=["runs"], metavar="RUNS", help="folders or URLs (default: runs)"
    )


def _show(parser: _Parser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these layers, or globs")
    parser.add_argument("--step", type=_count, help="layers at this step (default: the last)")
    _add_view(parser)


def _export(parser: _Parser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("name", nargs="?", metavar="NAME", help="a series, `metrics` or `epochs`")
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help=".npy, .npz, .csv or .zarr"
    )
    parser.add_argument(
        "--metrics", action="store_true", help="the metrics, whatever NAME could be"
    )
    parser.add_argument("--summary", action="store_true", help="the series' statistics by step")
    _add_steps(parser)
    parser.add_argument(
        "--samples", type=_numbers, nargs="+", action="extend", help="only these dataset indices"
    )
    _add_view(parser)


def _plot(parser: _Parser) -> None:
    parser.add_argument("run", metavar="RUN", help=_RUN)
    parser.add_argument("names", nargs="*", metavar="NAME", help="layers, globs or metrics")
    parser.add_argument(
        "-o", "--output", default="plot.png", metavar="FILE", help=".png, .svg or .pdf (plot.png)"
    )
    what = parser.add_mutually_exclusive_group()
    for name, purpose in zip(
        PLOTS,
        ("each layer's percentiles over the run (default)", "feature maps", "loss and metrics"),
        strict=True,
    ):
        what.add_argument(f"--{name}", dest="what", action="store_const", const=name, help=purpose)
    parser.add_argument("--sample", type=_count, help="the feature maps of this dataset index")
    _add_steps(parser)
    _add_view(parser)


def _diff(parser: _Parser) -> None:
    parser.add_argument("a", metavar="A", help=_RUN)
    parser.add_argument("b", metavar="B", help=_RUN)
    parser.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (default: 0)")
    parser.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default: 0)")
    parser.add_argument("--mode", choices=MODES, help="compare only this mode")


def _board(parser: _Parser) -> None:
    _ls(parser)
    parser.add_argument(
        "-p", "--port", type=_port, help="0 for any free one (default: 8040 if that is free)"
    )


def _check(parser: _Parser) -> None:
    parser.add_argument(
        "data", metavar="module:object", help="a dataset, a loader, or a function that returns one"
    )
    parser.add_argument("--model", metavar="module:object", help="try this model on a batch")
    parser.add_argument("--batch-size", type=int, metavar="N", help="for a dataset (default: 32)")
    parser.add_argument("--check", choices=("quick", "full"), default="quick", help="how much")
    parser.add_argument(
        "--full", dest="check", action="store_const", const="full", help="read every sample"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="CODE", help="leave out this warning"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")


def _add_view(parser: _Parser) -> None:
    parser.add_argument("--mode", choices=MODES, help="default: the first that was recorded")
    parser.add_argument("--kind", choices=KINDS, help="default: the first that was recorded")
    parser.add_argument("--rank", type=_count, help="one rank's part alone")


def _add_steps(parser: _Parser) -> None:
    parser.add_argument(
        "--steps", "--step", type=_numbers, nargs="+", action="extend", help=_NUMBERS
    )
    parser.add_argument("--epoch", type=int, help="only this epoch; -1 is the last")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 up")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is above 65535, the last port")
    return int(text)


def _numbers(text: str) -> list[int | range]:
    parts: list[int | range] = []
    for part in text.replace(" ", "").split(","):
        if re.fullmatch(r"-?\d+", part):
            parts.append(int(part))
        elif span := re.fullmatch(r"(\d+)-(\d+)", part):
            parts.append(range(int(span[1]), int(span[2]) + 1))
        elif span := re.fullmatch(r"(\d*):(\d*)(?::([1-9]\d*)?)?", part):
            parts.append(range(int(span[1] or 0), int(span[2] or sys.maxsize), int(span[3] or 1)))
        else:
            raise argparse.ArgumentTypeError(f"'{part}' is not understood: write them {_NUMBERS}")
    return parts
