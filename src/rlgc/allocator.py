"""Control of glibc's memory allocator. With another C library, these functions do nothing."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def retain_freed_memory() -> None:
    """By default glibc unmaps large tensors when they are freed, and the page faults slow an audit.

    Only the command line calls this, because a library must not configure its host process.
    """
    if glibc := _load_glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, 2**25)
        glibc.mallopt(M_TRIM_THRESHOLD, 2**27)


def release_freed_memory() -> None:
    """Return the heap's free pages to the system. The tiles of a large image leave about 1 GiB of them."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)
