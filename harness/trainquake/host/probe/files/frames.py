"""Tells the storage interposer how this Python lays out its frames, so that it can read them without the GIL.

The layout differs in every version. So it is not written down, but found in frames whose contents are known.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import CodeType, FrameType

_WORD = ctypes.sizeof(ctypes.c_void_p)
#: Every field that is looked for is among the first of its structure.
_OFFSETS = range(0, 24 * _WORD, _WORD)
_FUNCTIONS = {
    "is_running": "Py_IsInitialized",
    "thread_state": "PyGILState_GetThisThreadState",
    "line_at": "PyCode_Addr2Line",
    "length": "PyUnicode_GetLength",
    "character": "PyUnicode_ReadChar",
}
_NUMBERS = ("type", "top", "top_within", "caller", "code", "instruction", "first_instruction", "file_name")
#: Before that, a thread runs on the frame objects themselves.
_HAS_INNER_FRAMES = sys.version_info >= (3, 11)


class _FrameLayout(ctypes.Structure):
    """As in `storage/python_stack.h`."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in (*_FUNCTIONS, "code_type")),
        *((name, ctypes.c_long) for name in (*_NUMBERS, "is_set")),
    ]


def describe_to(library: ctypes.CDLL) -> None:
    """Raises ValueError if the interposer is not there, or the layout is not found. No line is then named."""
    layout = _FrameLayout.in_dll(library, "trainquake_python")
    word_at = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("trainquake_word_at", library))
    for field, name in _FUNCTIONS.items():
        setattr(layout, field, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p))
    _find_offsets(layout, word_at)
    layout.is_set = True


def _find_offsets(layout: _FrameLayout, word_at: Callable[[int], int]) -> None:
    def address_of(frame: FrameType) -> int:
        # In a frame object, the inner frame comes after the header and `f_back`.
        return word_at(id(frame) + object.__basicsize__ + _WORD) if _HAS_INNER_FRAMES else id(frame)

    def offset_of(value: int, structure: int, mask: int = -1) -> int:
        return _OFFSETS[[word_at(structure + offset) & mask for offset in _OFFSETS].index(value)]

    # The caller's frame stands still meanwhile.
    caller = sys._getframe(1)
    top, frame, code = address_of(sys._getframe()), address_of(caller), caller.f_code
    layout.code_type, layout.type = id(CodeType), offset_of(id(CodeType), id(code))
    layout.file_name = offset_of(id(code.co_filename), id(code))
    layout.caller, layout.code = offset_of(frame, top), offset_of(id(code), frame, mask=~3)
    if _HAS_INNER_FRAMES:
        layout.first_instruction = CodeType.__basicsize__
        layout.instruction = offset_of(id(code) + CodeType.__basicsize__ + caller.f_lasti, frame)
    else:
        layout.instruction = offset_of(caller.f_lasti // 2, frame, mask=0xFFFFFFFF)
    # With no Python call in between, since that call's frame would be the top one.
    state = ctypes.PYFUNCTYPE(ctypes.c_size_t)(layout.thread_state)()
    for offset in _OFFSETS:
        pointer = word_at(state + offset)
        for within in (-1, 0, _WORD):
            if (pointer if within < 0 else word_at(pointer + within)) == top:
                layout.top, layout.top_within = offset, within
                return
    raise ValueError("the thread's state does not lead to its frame")
