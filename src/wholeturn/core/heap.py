"""The heap of a process that has finished loading, and will now serve."""

import ctypes
import gc

_libc = ctypes.CDLL(None)


def settle() -> None:
    """Exempt what is loaded from collections, and give back the memory that loading it took.

    A full collection would hold up every stream while it walks the imported modules, and in a forked
    worker it would write to every shared page.
    """
    gc.freeze()
    release()


def release() -> None:
    """Return freed memory to the system. glibc would keep it, such as the 80 MB from reading a tokenizer."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
