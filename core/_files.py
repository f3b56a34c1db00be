"""Write a file whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from condensation.core._errors import SettingError


def _refusal(path: str | os.PathLike[str], error: OSError) -> SettingError:
    return SettingError(f"Cannot write {path}: {error.strerror}. Choose another path.")


def check_writable(path: Path) -> None:
    """Find a path that cannot be written before the work, not after it."""
    try:
        (folder := path.expanduser().parent).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _refusal(path, error) from error


@contextlib.contextmanager
def written(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same name, which replaces ``path`` once the block has ended well."""
    final = Path(path).expanduser()
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=final.parent) as folder:
            yield (temporary := Path(folder, final.name))
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(final)
    except OSError as error:
        raise _refusal(path, error) from error
