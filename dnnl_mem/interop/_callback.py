"""A C callback that returns an address from a Python function, and stays safe if a signal arrives.

If a ctypes callback raises, its caller gets whatever lay on the stack as the result. No `try` prevents that,
because Python runs signal handlers as a function starts, before its first line.

Invariants:

- The callback that C calls runs no Python code itself. Python runs in inner callbacks that return nothing,
  and leaves the address in a slot. An empty slot gives null.
- Signals that are already pending are handled in a generator, which resumes inside its `try`.
- An exception from a signal handler is postponed until C has returned to Python, as in any plain C call.
- An interrupted function is tried once more. Returning null would make the C caller raise its own error,
  and the postponed interrupt would then abort the first `__exit__` that ran for that error.
- A signal in the microsecond between that generator and the function is printed as ignored, and gives null.
  The inner callbacks keep the GIL, so that other threads cannot lengthen that time.
- Nothing here refers to a global when it is called, since C may call it as the interpreter exits.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from ctypes import c_int, c_size_t, c_void_p, py_object
from functools import partial
from itertools import repeat
from operator import call, itemgetter

make_immortal = ctypes.PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))
_add_pending_call = ctypes.PYFUNCTYPE(c_int, c_void_p, py_object)(("Py_AddPendingCall", ctypes.pythonapi))


class _Interrupts(list[BaseException]):
    """The postponed exceptions. `PyObject_IsTrue` raises the first, and can run as a pending call."""

    def __bool__(self) -> bool:
        if len(self):
            del self[1:]
            raise self.pop()
        return False


def address_callback(function: Callable[..., int | None], *argtypes: type) -> int:
    """The address of an immortal C function that calls `function`. That may raise only if interrupted."""
    this_thread, main = threading.get_ident, threading.main_thread().ident
    addresses: dict[int, int] = {}
    interrupts = _Interrupts()
    raise_later = partial(_add_pending_call, ctypes.pythonapi.PyObject_IsTrue, interrupts)
    last_steps: dict[int | None, Callable[[], object]] = {}

    def put_off(error: BaseException) -> None:
        # The traceback would keep what the interrupted call had allocated.
        interrupts.append(error.with_traceback(None))
        last_steps[main] = raise_later

    def handle_signals() -> Iterator[None]:
        while True:
            try:
                # Handlers also run when a loop repeats, and Python may raise at the line before the loop.
                # This first `yield` keeps that line inside the `try`.
                yield
                while True:
                    yield
            except BaseException as error:
                put_off(error)

    def fill_slot(*arguments: object) -> None:
        for _ in range(2):
            try:
                addresses[this_thread()] = function(*arguments) or 0
                return
            except BaseException as error:
                if this_thread() != main:
                    raise
                put_off(error)

    handlers = {main: handle_signals()}
    next(handlers[main])
    # Each of these iterators does its step, in C and for the calling thread, whenever it is advanced.
    threads = iter(this_thread, None)
    handling = map(next, map(handlers.get, threads, repeat(repeat(None))), repeat(None))
    before = iter(ctypes.PYFUNCTYPE(None)(partial(next, handling)), True)
    inner = map(itemgetter(1), zip(before, repeat(ctypes.PYFUNCTYPE(None, *argtypes)(fill_slot))))
    after = map(call, map(last_steps.pop, threads, repeat(bool)))
    results = map(itemgetter(0), zip(map(addresses.pop, threads, repeat(0)), after, strict=False))
    # ctypes calls the class with the arguments, and then converts the instance to an integer.
    steps = {"__init__": property(partial(next, inner)), "__index__": staticmethod(partial(next, results))}
    callback = ctypes.CFUNCTYPE(c_size_t, *argtypes)(type("Call", (), steps))
    make_immortal(callback)
    return ctypes.cast(callback, c_void_p).value or 0
