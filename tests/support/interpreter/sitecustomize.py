"""With this folder on PYTHONPATH, a rank's Triton interpreter sums a `tl.dot` as a tensor core does.

Left alone it calls NumPy's product, whose order follows the tile. With this model, the bits still show
any difference in which terms a kernel sums and in what order. Only a GPU can show that the model holds.
"""

import dataclasses
import os
import threading

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
from triton.runtime import interpreter

STEP_INPUTS = 16


def dot_in_steps(_, a, b, total, *precision):
    sums = total.data
    for first in range(0, a.data.shape[-1], STEP_INPUTS):
        step = slice(first, first + STEP_INPUTS)
        sums = (a.data[:, step].astype(float) @ b.data[step].astype(float) + sums).astype(np.float32)
    return interpreter.TensorHandle(sums, total.dtype.scalar)


def launch_alone(executor, *arguments, _launch=interpreter.GridExecutor.__call__, _lock=threading.Lock(), **keywords):  # noqa: B008
    with _lock, np.errstate(all="ignore"):  # the interpreter has one program id for all threads
        return _launch(executor, *arguments, **keywords)


builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # a third of its time
interpreter.InterpreterBuilder.create_dot = dot_in_steps
interpreter.GridExecutor.__call__ = launch_alone
