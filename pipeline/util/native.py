"""Call a C function many times in a row, without going back to Python in between.

Each call through ctypes releases the GIL and then queues for it again. With many threads and calls
of a few microseconds, that queue sets the pace. Here a whole batch releases it once.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.util import transfers

Integers = NDArray[np.int64]
_MOST_ARGUMENTS = 10


def call_each(
    function: int, *arguments: ArrayLike, errno: int = 0, batch_total: int = 0
) -> Integers:
    """Call the function at this address once for each item of the broadcast `arguments`.

    They must be integers or addresses, and the results are the whole 64 bits of each return value.
    With `errno`, the address of this thread's errno, the function must return an int or a byte
    count. A call that fails then gives minus its errno. With `batch_total` as well, the calls count
    towards this thread's transfer, which takes that many in all.
    """
    table = np.zeros((np.broadcast(*arguments).size, _MOST_ARGUMENTS + 2), np.int64)
    for column, values in enumerate(arguments):
        table[:, column] = values
    if batch_total:
        table[:, -1] = -1  # until a call has stored its errno there
        transfers.watch(lambda: int((table[:, -1] >= 0).sum()), batch_total)
    if len(table):
        _loop()(function, table.ctypes.data, len(table), errno or table.ctypes.data)
    results, errors = table[:, _MOST_ARGUMENTS:].T
    if errno:  # A function that returns an int leaves the upper 32 bits undefined.
        results = np.where(results.astype(np.int32) == -1, -errors, results)
    return np.asarray(results)


def addresses(rows: NDArray[Any]) -> Integers:
    """The address of each item along the first axis."""
    return np.asarray(rows.ctypes.data + np.arange(len(rows)) * rows.strides[0], np.int64)


@functools.cache
def _loop() -> Any:
    """Compile the loop, which takes milliseconds. Numba would take a second to import.

    A row of its table holds the arguments, and then room for the result and for errno. Every
    function is passed all the arguments, since the 64-bit calling conventions ignore extra ones.
    """
    from llvmlite import binding, ir

    word, errno_type = ir.IntType(64), ir.IntType(32)
    callee = ir.FunctionType(word, [word] * _MOST_ARGUMENTS)
    parameters = callee.as_pointer(), word.as_pointer(), word, errno_type.as_pointer()
    loop = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "call_each")
    function, table, count, errno = loop.args
    entry, body, end = (loop.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    ir.IRBuilder(end).ret_void()

    code = ir.IRBuilder(body)
    number = code.phi(word)
    row = code.gep(table, [code.mul(number, word(_MOST_ARGUMENTS + 2))])
    *given, result, error = (code.gep(row, [word(n)]) for n in range(_MOST_ARGUMENTS + 2))
    code.store(code.call(function, [code.load(each) for each in given]), result)
    code.store(code.sext(code.load(errno), word), error)
    following = code.add(number, word(1))
    number.add_incoming(word(0), entry)
    number.add_incoming(following, body)
    code.cbranch(code.icmp_signed("<", following, count), body, end)

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(loop.module)), machine)
    compiled: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(
        engine.get_function_address(loop.name)
    )
    compiled.engine = engine  # which owns the machine code
    return compiled
