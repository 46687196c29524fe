import subprocess
import sys

from tpuobs.journal import locks

LOOK = "import sys; from tpuobs.journal.locks import is_locked; print(is_locked(sys.argv[1]))"


def seen_from_outside(path):
    return subprocess.check_output([sys.executable, "-c", LOOK, path], text=True).strip()


def test_looking_at_our_own_lock_by_another_path_does_not_drop_it(tmp_path):
    lock, other = locks.Lock(tmp_path / "a.lock"), tmp_path / "b.lock"
    assert locks.is_locked(tmp_path / "a.lock") is None
    assert lock.acquire()
    other.hardlink_to(tmp_path / "a.lock")  # as a second mount of the folder would show it
    assert locks.is_locked(other)
    assert not locks.Lock(other).acquire()
    assert seen_from_outside(other) == "True"
    lock.release()
    assert (locks.is_locked(other), seen_from_outside(other)) == (False, "False")


def test_a_lock_whose_file_was_removed_is_taken_again(tmp_path):
    lock = locks.Lock(tmp_path / "a.lock")
    assert lock.acquire()
    (tmp_path / "a.lock").unlink()
    assert lock.acquire()
    assert seen_from_outside(tmp_path / "a.lock") == "True"
    lock.release()
