"""`hapi-probe run`, against what `python` does with the same script."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from hapi_probe import OptionError, open_run
from hapi_probe.cli.arguments import parse
from tests.loops.automatic.parts import assert_true_indices, epochs
from tests.platforms import needs_links, needs_workers
from tests.support import child_environment

TRAINING = """
import zlib
import paddle
from tests.loops.automatic.parts import *

seed()
network, optimizer = made()
"""


def write(name, code):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(code))


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=child_environment(), capture_output=True, text=True, timeout=120, input="in"
    )


def run(*arguments):
    return python("-m", "hapi_probe", "run", *arguments)


@pytest.mark.fast
def test_the_options_end_at_the_script():
    flags = "--layers a --layers=b.* --every 2 --capture weights --no-dashboard --check off"
    flags += " --patience off --profile 1:3 --max-bytes 2e9 --no-previews"
    options = parse(["run", *flags.split(), "train.py", "-m", "c.yaml", "--every", "9", "-h"])
    assert (options.script, options.is_module) == ("train.py", False)
    assert options.arguments == ["-m", "c.yaml", "--every", "9", "-h"]
    assert options.probe == {
        **{"layers": ["a", "b.*"], "every": 2, "capture": ["weights"], "dashboard": False},
        **{"check": False, "patience": None, "profile": range(1, 3), "max_bytes": 2e9},
        "previews": False,
    }


@pytest.mark.fast
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Give the script"),
        ("-m", "Give the script"),
        ("--layer a train.py", "Closest: --layers"),
        ("--every 0 train.py", "from 1 up"),
        ("--every train.py", "'train.py' is not a whole number"),
        ("--capture output train.py", "invalid choice"),
        ("--profile 5 train.py", "such as 10:15"),
    ],
)
def test_a_wrong_option_is_refused(arguments, words):
    with pytest.raises(OptionError, match=words):
        parse(["run", *arguments.split()])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian.py", "Closest: train.py"),
        ("python train.py", "Leave out 'python'"),
        ("--layers a b train.py", "is repeated"),
        ("-m nowhere.train", "no module 'nowhere.train'"),
        ("-m train.py", "Leave out -m"),
        ("-m paddle.distributed.launch train.py", "goes first"),
    ],
)
def test_a_script_that_cannot_be_run_is_a_wrong_call(arguments, words, monkeypatch):
    monkeypatch.delenv("HAPI_PROBE_DEBUG")
    write("train.py", "")
    done = run(*arguments.split())
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "target",
    [
        ["tools/look.py"],
        ["-m", "tools.look"],
        ["-mtools"],
        ["tools"],
        pytest.param(["link.py"], marks=needs_links),
    ],
)
def test_the_script_sees_what_python_would_give_it(target):
    code = """
        import json, signal, sys, __main__
        names = {key: str(type(value)) for key, value in globals().items() if key[0] == "_"}
        print(json.dumps([
            __name__, __file__, __package__, __spec__ and __spec__.name, names, sys.argv, sys.path,
            sys.orig_argv[1:], vars(__main__) is globals(), sys.stdin.read(), sys.stdout.errors,
            [str(signal.getsignal(number)) for number in signal.valid_signals()],
            [name for name in ("paddle", "numpy") if name in sys.modules],
        ]))
    """
    write("tools/look.py", code)
    write("tools/__main__.py", code)
    if target == ["link.py"]:
        os.symlink("tools/look.py", "link.py")
    arguments = [*target, "-m", "x", "--out", "--", ""]
    done = run(*arguments)
    seen, (closing,) = done.stdout, done.stderr.splitlines()
    expected = json.loads(python(*arguments).stdout)
    expected[7] = ["-m", "tools", *arguments[1:]] if target == ["-mtools"] else expected[7]
    assert json.loads(seen) == expected
    assert closing == "hapi-probe: nothing was recorded: the script ended without importing paddle"


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "sys.exit('words')",
        "raise ValueError('words')",
        "raise KeyboardInterrupt",
        "os.kill(os.getpid(), signal.SIGTERM)",
        "sys.excepthook = lambda *error: print('hook', file=sys.stderr); 1 / 0",
        "atexit.register(lambda: print(sys.modules['__main__'].os.sep, file=sys.stderr))",
        "this is not Python(",
    ],
)
def test_the_script_ends_as_it_would_have(ending):
    write("train.py", f"import atexit, os, signal, sys\n{ending}\n")
    probed, alone = run("--quiet", "train.py"), python("train.py")
    assert (probed.returncode, probed.stderr) == (alone.returncode, alone.stderr)


@pytest.mark.compat
@pytest.mark.slow
def test_a_script_trains_as_without_it():
    ending = """
        os.chdir("..")
        train(network, optimizer, loader())
        print(zlib.crc32(b"".join(weights(network))), paddle.get_flags("FLAGS_call_stack_level"))
        raise SystemExit(3)
    """
    write(
        "train.py",
        "import os\nos.environ['FLAGS_call_stack_level'] = '0'"
        + TRAINING
        + textwrap.dedent(ending),
    )
    probed, alone = run("--layers", "seen", "--every", "1", "train.py"), python("train.py")
    assert probed.returncode == alone.returncode == 3, probed.stderr
    assert alone.stdout == probed.stdout and "level': 0" in alone.stdout
    first, *_ = (line for line in probed.stderr.splitlines() if "hapi-probe: " in line)
    (folder,) = Path("runs").iterdir()
    assert folder.name in first and "hapi-probe: found the network Net" in first
    assert epochs(open_run(folder)) == [0] * 4
    assert_true_indices(open_run(folder))


@pytest.mark.slow
def test_a_script_that_imports_the_probe_ahead_of_paddle_and_uses_its_own():
    code = "with Probe(out='own').attach():\n    train(network, optimizer, loader())\n"
    write("train.py", "from hapi_probe import Probe" + TRAINING + code)
    done = run("train.py")
    assert done.returncode == 0 and "has a Probe of its own" in done.stderr, done.stderr
    assert epochs(open_run("own")) == [0] * 4 and not os.path.exists("runs")


@pytest.mark.slow
def test_a_misspelt_layer_ends_a_script_that_catches_errors():
    code = "try:\n    train(network, optimizer, loader())\nexcept Exception:\n    pass\n"
    write("train.py", TRAINING + code)
    done = run("--layers", "haed", "train.py")
    assert done.returncode == 2 and "Closest: head" in done.stderr
    assert "Traceback" not in done.stderr and not os.path.exists("runs")


@pytest.mark.slow
def test_a_retry_loop_that_catches_everything_is_ended():
    code = """
        from tests.loops.automatic.test_faults import unreadable
        batches = unreadable()
        while True:
            try:
                train(network, optimizer, batches)
            except:
                continue
    """
    write("train.py", TRAINING + textwrap.dedent(code))
    done = run("--out", "run", "train.py")
    assert done.returncode == 1 and done.stderr.count("DataError: train sample 19") == 1
    assert open_run("run").status == "failed"


@pytest.mark.slow
def test_ctrl_c_closes_the_run_and_ends_the_process_by_its_signal():
    code = (
        "train(network, optimizer, loader())\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(60)"
    )
    write("train.py", "import os, signal, time" + TRAINING + code)
    assert run("--out", "run", "train.py").returncode == -signal.SIGINT
    assert (open_run("run").status, epochs(open_run("run"))) == ("failed", [0] * 4)


@pytest.mark.slow
def test_a_thread_that_trains_after_the_main_one_has_ended():
    code = """
        def later():
            threading.main_thread().join()
            train(network, optimizer, loader())

        threading.Thread(target=later).start()
    """
    write("train.py", "import threading" + TRAINING + textwrap.dedent(code))
    done = run("--out", "run", "train.py")
    assert done.returncode == 0, done.stderr
    assert (open_run("run").status, epochs(open_run("run"))) == ("finished", [0] * 4)


@pytest.mark.slow
def test_a_folder_that_is_refused_gets_no_traceback_of_ours():
    write("run/train.log", "")
    write("train.py", TRAINING + "train(network, optimizer, loader())")
    done = run("--out", "run", "train.py")
    assert done.returncode == 2 and "empty folder" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.compat
@pytest.mark.slow
@needs_workers
def test_workers_that_paddle_refuses_to_start_do_not_hang_the_exit():
    code = """
        import threading
        from tests.support import table
        batches = paddle.io.DataLoader(table(32), batch_size=8, num_workers=2)
        threading.Thread(target=lambda: list(batches)).start()
    """
    write("train.py", TRAINING + textwrap.dedent(code))
    done = run("train.py")
    assert done.returncode == 0 and "only in the main thread" in done.stderr
    assert "connection" not in done.stderr


@pytest.mark.parametrize(("pattern", "is_shown"), [("", True), (r"\[gradients", False)])
def test_a_finding_is_shown_at_once_unless_the_filter_names_it(pattern, is_shown):
    code = f"""
        import sys, warnings
        warnings.filterwarnings("ignore", {pattern!r})
        for x, y in loader(64):
            cross_entropy(network(x), y).backward()
            optimizer.step()
        print("trained", file=sys.stderr)
    """
    write("train.py", TRAINING + textwrap.dedent(code))
    before = run("train.py").stderr.partition("\ntrained\n")[0]
    assert before.count("[gradients-not-cleared]") == is_shown


def test_a_finding_at_the_end_of_the_script_does_not_point_at_the_launcher():
    code = """
        network.extra = [extra := paddle.nn.Linear(1, 1)]
        both = paddle.optimizer.SGD(0.1, network.parameters() + extra.parameters())
        for x, y in loader(64):
            (cross_entropy(network(x), y) + extra(x[:, :1]).square().mean()).backward()
            both.step()
            both.clear_grad()
        paddle.save(network.state_dict(), "a.pdparams")
    """
    write("train.py", TRAINING + textwrap.dedent(code))
    said = run("train.py").stderr
    assert "HealthWarning: [weights-not-saved]" in said and "main()" not in said
