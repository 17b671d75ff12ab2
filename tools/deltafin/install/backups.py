"""Keeping the weights out of Time Machine, which would otherwise copy 1.6 TB that can be downloaded again."""

import ctypes
import os
import plistlib
import sys
from collections.abc import Iterable
from pathlib import Path

from deltafin.console import warn

# The extended attribute that `tmutil addexclusion` sets. It needs no privileges, and moves with its folder.
_ATTRIBUTE = b"com.apple.metadata:com_apple_backup_excludeItem"
_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def exclude(folders: Iterable[Path]) -> None:
    """On a Mac, make each folder and exclude it. Never give the root itself, which may be the user's checkout."""
    if sys.platform == "darwin":
        setxattr = ctypes.CDLL(None, use_errno=True).setxattr  # Python has os.setxattr on Linux only
        for folder in folders:
            folder.mkdir(exist_ok=True)
            size, position, options = ctypes.c_size_t(len(_VALUE)), ctypes.c_uint32(0), ctypes.c_int(0)
            if setxattr(os.fsencode(folder), _ATTRIBUTE, _VALUE, size, position, options) != 0:
                cause = os.strerror(ctypes.get_errno())
                warn(f"cannot exclude {folder} from Time Machine ({cause}); exclude it in Time Machine's options.")
