import os
import pickle
import signal
import stat
import subprocess
import sys

import pytest

from caffe2.python import core
from recaffe.proto import FormatError
from recaffe.proto.databases import DB_TYPES, Reader, database_exists, read_records, write_records

RECORDS = [(b"a", b"1"), (b"b", b""), (b"c", b"\0" * 9000)]
each_type = pytest.mark.parametrize("db_type", DB_TYPES)


def keys(records):
    return b"".join(key for key, _ in records)


def test_a_minidb_record_is_two_lengths_a_key_and_a_value(tmp_path):
    write_records("minidb", tmp_path / "db", [(b"k", b"xyz")])
    assert (tmp_path / "db").read_bytes() == bytes.fromhex("01000000 03000000") + b"kxyz"


@each_type
def test_writing_replaces_what_was_there(tmp_path, db_type):
    path = tmp_path / "mes données"
    assert not database_exists(db_type, path)
    write_records(db_type, path, [(b"old", b"0")])
    write_records(db_type, path, RECORDS)
    assert database_exists(db_type, path)
    assert list(read_records(db_type, path)) == RECORDS
    assert os.listdir(tmp_path) == ["mes données"]


@each_type
def test_a_process_killed_while_writing_leaves_the_old_database_whole(tmp_path, db_type):
    write_records(db_type, tmp_path / "db", RECORDS)
    script = """
import os, signal, sys
from recaffe.proto.databases import write_records
def records():
    yield from ((b"%d" % k, bytes(100_000)) for k in range(20))
    os.kill(os.getpid(), signal.SIGKILL)
write_records(*sys.argv[1:], records())
"""
    killed = subprocess.run([sys.executable, "-c", script, db_type, tmp_path / "db"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(read_records(db_type, tmp_path / "db")) == RECORDS


@each_type
def test_a_failed_write_changes_nothing(tmp_path, db_type):
    write_records(db_type, tmp_path / "db", RECORDS)
    with pytest.raises(FormatError, match=r"cannot write .*db"):
        write_records(db_type, tmp_path / "db", [(b"new", b"1"), (b"", b"no key")])
    assert list(read_records(db_type, tmp_path / "db")) == RECORDS
    assert os.listdir(tmp_path) == ["db"]


def write_elsewhere(path, append, before=""):
    script = f"""
import resource, sys
from recaffe.proto.databases import open_writer
{before}
writer = open_writer("lmdb", sys.argv[1], {append})
for size in (5000, 37, 30_000):
    for k in range(500):
        writer.put(b"%04d" % k, b"n" * size)
    writer.commit()
writer.close()
"""
    subprocess.run(
        [sys.executable, "-c", script, path], check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )


OLD = [(b"%04d" % k, b"o" * 1000) for k in range(300)]
NEW = [(b"%04d" % k, b"n" * 30_000) for k in range(500)]


def test_an_lmdb_that_is_saved_over_is_read_to_its_end(tmp_path):
    write_records("lmdb", tmp_path, OLD)
    records = read_records("lmdb", tmp_path)
    first = next(records)
    write_elsewhere(tmp_path, append=False)
    assert list(read_records("lmdb", tmp_path)) == NEW
    write_records("lmdb", tmp_path, RECORDS)
    assert [first, *records] == OLD


def test_an_lmdb_that_is_changed_in_place_stops_its_reader(tmp_path):
    write_records("lmdb", tmp_path, OLD)
    records = read_records("lmdb", tmp_path)
    next(records)
    write_elsewhere(tmp_path, append=True)
    with pytest.raises(FormatError, match="changed while it was being read"):
        next(records)
    assert list(read_records("lmdb", tmp_path)) == NEW


def test_an_lmdb_grows_within_a_limited_address_space(tmp_path):
    write_elsewhere(tmp_path, append=False, before="resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))")
    assert list(read_records("lmdb", tmp_path)) == NEW


def test_a_link_a_mode_and_a_pipe_survive_being_written(tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real", "link", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    write_records("minidb", link, RECORDS)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600
    assert list(read_records("minidb", real)) == RECORDS
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as other_end:
        write_records("minidb", pipe, RECORDS[:1])
        assert other_end.read().endswith(b"a1") and pipe.is_fifo()


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (bytes.fromhex("01000000 03000000") + b"kxy", "truncated.* byte 0 "),
        (bytes.fromhex("01000000 00000000") + b"k\1\0", "truncated.* byte 9 "),
        (bytes.fromhex("01000000 ffffff7f") + b"k", "truncated"),
        (bytes.fromhex("01000000 ffffffff") + b"k", "damaged"),
        (bytes(20), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_a_bad_minidb_is_named_with_its_cause(tmp_path, data, fault):
    (tmp_path / "x.minidb").write_bytes(data)
    with pytest.raises(FormatError, match=f"x.minidb .*{fault}"):
        list(read_records("minidb", tmp_path / "x.minidb"))


@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_truncated_lmdb_is_refused(tmp_path, share):
    write_records("lmdb", tmp_path, [(b"%d" % k, bytes(50_000)) for k in range(20)])
    os.truncate(tmp_path / "data.mdb", int(share * (tmp_path / "data.mdb").stat().st_size))
    with pytest.raises(FormatError, match=tmp_path.name):
        list(read_records("lmdb", tmp_path))


@pytest.mark.parametrize(
    ("written", "read", "fault"),
    [
        ("lmdb", "minidb", "is an LMDB"),
        ("minidb", "lmdb", "is a file"),
        ("minidb", "leveldb", "not supported"),
    ],
)
def test_the_wrong_type_is_explained(tmp_path, written, read, fault):
    write_records(written, tmp_path / "db", RECORDS)
    with pytest.raises(FormatError, match=fault):
        list(read_records(read, tmp_path / "db"))


@each_type
def test_readers_go_round_take_their_share_and_pickle(tmp_path, db_type):
    path = str(tmp_path / "db")
    write_records(db_type, path, RECORDS)
    whole, even, odd = Reader(db_type, path), Reader(db_type, path, 2, 0), Reader(db_type, path, 2, 1)
    assert [keys(reader.take(4)) for reader in (whole, even, odd)] == [b"abca", b"acac", b"bbbb"]
    assert keys(pickle.loads(pickle.dumps(whole)).take(3)) == keys(whole.take(3)) == b"bca"
    with pytest.raises(FormatError, match="no records for shard 3 of 4"):
        Reader(db_type, path, 4, 3).take(1)


@each_type
def test_create_db_commits_when_a_transaction_is_deleted_and_can_append(tmp_path, db_type):
    path = str(tmp_path / "db")
    for mode, records in ((core.C.Mode.new, RECORDS[:2]), (core.C.Mode.write, RECORDS[2:])):
        db = core.C.create_db(db_type, path, mode)
        for key, value in records:
            transaction = db.new_transaction()
            transaction.put(key.decode(), value)
            del transaction
        if db_type == "minidb":  # an LMDB cannot be opened twice
            assert list(read_records(db_type, path))[-1] == records[-1]
        del db
    db = core.C.create_db(db_type, path, core.C.Mode.read)
    cursor, found = db.new_cursor(), []
    while cursor.valid():
        found.append((cursor.key(), cursor.value()))
        cursor.next()
    assert found == RECORDS
    with pytest.raises(FormatError, match="past the last record"):
        cursor.key()
    with pytest.raises(FormatError, match="not open for writing"):
        db.new_transaction()
