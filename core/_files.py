"""Write a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from condensation.core._errors import SettingError


def _refusal(path: str | os.PathLike[str], error: OSError) -> SettingError:
    return SettingError(f"Cannot write {path}: {error.strerror or error}. Choose another path.")


def _to_replace(path: Path) -> Path | None:
    """Return the file behind any symlinks, or ``None`` for what must be written in place.

    That is a pipe, a device, an open descriptor, a file with several names, or one in a folder closed to the user.
    """
    real = Path(os.path.realpath(path))
    if not path.exists():
        real.parent.mkdir(parents=True, exist_ok=True)
        return real
    is_descriptor = path.absolute().as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/"))
    is_own = path.is_file() and not is_descriptor and real.stat().st_nlink == 1
    return real if is_own and os.access(real.parent, os.W_OK) else None


def check_writable(path: Path) -> None:
    """Find a path that cannot be written before the work, not after it."""
    try:
        if (real := _to_replace(path.expanduser())) is not None:
            tempfile.TemporaryFile(dir=real.parent).close()
        elif not os.access(path.expanduser(), os.W_OK):
            raise PermissionError(errno.EACCES, "permission denied")
    except OSError as error:
        raise _refusal(path, error) from error


@contextlib.contextmanager
def written(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same name, whose content goes to ``path`` once the block has ended well."""
    final = Path(path).expanduser()
    try:
        real = _to_replace(final)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=real and real.parent) as folder:
            yield (temporary := Path(folder, final.name))
            if real is None:
                final.write_bytes(temporary.read_bytes())
                return
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if real.exists():
                _copy_permissions(real, temporary)
            temporary.replace(real)
    except OSError as error:
        raise _refusal(path, error) from error


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(new, *owner)
    shutil.copymode(old, new)
