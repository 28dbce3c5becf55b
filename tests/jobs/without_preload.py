#!/usr/bin/env python3
"""Runs Python with no preloaded library, as a statically linked launcher could."""

import ctypes
import os
import sys

del os.environ["LD_PRELOAD"]
argv = [os.fsencode(each) for each in (sys.executable, *sys.argv[1:])]
ctypes.CDLL("libc.so.6").execv(argv[0], (ctypes.c_char_p * (len(argv) + 1))(*argv))
