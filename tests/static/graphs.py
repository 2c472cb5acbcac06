"""Which IR this process uses, and a clean slate for building a static graph."""

import contextlib

import paddle
from paddle import static

from tests.support import PADDLE_2, seed

IR_FLAG = "FLAGS_enable_pir_api"
PIR = not PADDLE_2 and paddle.get_flags(IR_FLAG)[IR_FLAG]
OLD_IR_OF_3 = not (PIR or PADDLE_2)

# A PIR value does not keep its program alive, and crashes the process if it is used without it.
_PROGRAMS = []


@contextlib.contextmanager
def fresh():
    """New default programs, names, scope and seeds, as in a new process."""
    programs = static.Program(), static.Program()
    _PROGRAMS.append(programs)
    with (
        static.scope_guard(static.Scope()),
        static.program_guard(*programs),
        paddle.utils.unique_name.guard(),
    ):
        seed()
        yield programs
