"""Names the source in every error that reading it raises."""

import errno
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain_neuro.errors import InputError

# What the readers' libraries raise for a damaged file.
DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a failure into an InputError that starts with `name`."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(name)):
            raise
        raise InputError(f"{name}: {error}") from error
    except PermissionError as error:
        raise InputError(f"{name}: can't be read ({error}). Check its permissions.") from error
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"{name}: can't be read ({error}). It may be truncated or damaged: copy or save it again."
        ) from error
