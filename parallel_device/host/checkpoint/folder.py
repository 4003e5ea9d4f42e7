"""A checkpoint's folder: who may use it when, and the rename that commits a save.

Every save writes files under names of its own, and only the host renames its manifest into place.
So a writer that was killed or abandoned can leave nothing worse than a file that nobody refers to.
"""

import contextlib
import errno
import os
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from device_thread import checks
from device_thread.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from parallel_device.host.checkpoint import manifest, shards
from parallel_device.host.checkpoint.manifest import SHARD_NAME, Manifest

MANIFEST = "manifest.json"
LOCK = "checkpoint.lock"
_DISPOSABLE = re.compile(rf"{SHARD_NAME.pattern}|manifest-[0-9a-f]{{16}}\.tmp")
_NO_LOCKS = frozenset((errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP))
_held: set[tuple[int, Path]] = set()  # which thread has which lock; each use of it is atomic


def checked_path(path: Any) -> Path:
    """The argument `path`, made absolute because devices may have another working directory."""
    name = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not name or "\0" in name:
        raise InvalidArgumentError(f"path must name a folder, not {checks.shown(path)}")
    return Path(os.path.realpath(name))


def shard_name(token: str, writer: int | str) -> str:
    """The file that a rank, or "host", writes in the save `token`."""
    return f"shard-{token}-{writer}.npz"


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Manifest]:
    """The committed manifest. No save removes its shards during the block."""
    with contextlib.ExitStack() as stack:
        # A copy may lack the lock file, and a file system may lack locks. Checksums still hold.
        with contextlib.suppress(OSError, ImportError):
            stack.enter_context(_locked(folder, exclusive=False))
        found = _committed(folder)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "No checkpoint", str(folder / MANIFEST))
        _require_shards(folder, found)
        yield found


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[str]:
    """The sole right to save in `folder`, and a fresh token for the names of its files."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        remedy = "Save on Linux, macOS or WSL"
        raise _cannot_lock(folder, "this platform has no flock", remedy) from None
    _create(folder)
    _require_ours(folder)
    with _locked(folder, exclusive=True):
        _sweep(folder)  # what a killed save left may be what fills the disk
        try:
            yield os.urandom(8).hex()
        finally:
            with contextlib.suppress(OSError):  # the next save sweeps again
                _sweep(folder)


def commit(folder: Path, token: str, new: Manifest) -> None:
    """Make `new` the checkpoint. Its shards are on the disk already."""
    for name in new.files:
        if not (folder / name).exists():
            raise FailedPreconditionError(
                f"a device wrote {str(folder / name)!r}, but the host cannot see it. "
                "Save to a file system that the host and all devices share."
            )
    draft = folder / f"manifest-{token}.tmp"
    with shards.new_file(draft) as file:
        file.write(manifest.encode(new))
    _sync(folder)  # the shards' names must be durable before a manifest that needs them
    os.replace(draft, folder / MANIFEST)
    _sync(folder)


def _committed(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    try:
        _size(path)
        return manifest.decode(path.read_bytes(), path)
    except FileNotFoundError:
        return None


def _size(path: Path) -> int:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):  # a link could lead outside, and a pipe would block
        raise shards.damaged(path, "it is not a regular file")
    return status.st_size


def _require_shards(folder: Path, found: Manifest) -> None:
    for name, expected in found.files.items():
        try:
            size = _size(folder / name)
        except FileNotFoundError:
            raise shards.damaged(folder / name, "it is missing") from None
        if size != expected:
            raise shards.damaged(folder / name, f"it has {size} bytes instead of {expected}")


def _require_ours(folder: Path) -> None:
    with os.scandir(folder) as entries:
        foreign = sorted(
            entry.name
            for entry in entries
            if entry.is_dir()
            or entry.is_symlink()
            or not (entry.name in (MANIFEST, LOCK) or _DISPOSABLE.fullmatch(entry.name))
        )
    try:
        _committed(folder)
    except DataLossError:
        foreign.append(MANIFEST)
    if foreign:
        raise FailedPreconditionError(
            f"{str(folder)!r} holds {checks.shown(foreign)}, which save does not know as part of "
            "a checkpoint and will not replace. Move that away, or save to a new folder."
        )


def _sweep(folder: Path) -> None:
    """Delete our files that the manifest does not need.

    It asks the disk which manifest that is, because Ctrl-C may land on either side of the rename.
    """
    found = _committed(folder)
    unused = set(filter(_DISPOSABLE.fullmatch, os.listdir(folder))) - set(
        found.files if found else ()
    )
    if unused:
        _sync(folder)  # or a power cut could bring back a manifest that needs them
    for name in unused:
        (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Hold the folder's lock, which the system releases if the process dies."""
    import fcntl  # here, so that the package imports on systems without it

    holder = threading.get_ident(), folder
    if holder in _held:
        raise FailedPreconditionError(
            f"{str(folder)!r} is in use by a save or load that this call has interrupted, as a "
            "signal handler does, so it would wait for itself. Set a flag in the handler, and "
            "act on it between steps."
        )
    flags = os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY
    descriptor = os.open(folder / LOCK, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    with contextlib.ExitStack() as stack:
        stack.callback(_held.discard, holder)
        stack.callback(os.close, descriptor)
        _held.add(holder)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        except OSError as error:
            if not exclusive or error.errno not in _NO_LOCKS:
                raise
            cause = f"its file system refuses flock ({error.strerror})"
            remedy = "Mount it with locks, or save to one that has them, such as a local disk"
            raise _cannot_lock(folder, cause, remedy) from None
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child has it open too
        yield


def _cannot_lock(folder: Path, cause: str, remedy: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"save cannot lock {str(folder)!r}, because {cause}. Without the lock, two saves could "
        f"destroy each other's files, so nothing was saved. {remedy}. "
        "The folder can then be copied here, since load needs no lock."
    )


def _create(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync(each.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
