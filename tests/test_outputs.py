import os
import stat
import subprocess
import sys

from mmtune.files import write_atomically


def test_a_symlink_is_written_through_and_the_file_keeps_its_permissions(tmp_path):
    target = tmp_path / "target"
    target.write_text("old")
    target.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to("target")
    write_atomically(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_fifo_gets_a_stream(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(fifo, "rows")
        assert reader.read() == b"rows"
    assert fifo.is_fifo()


def test_a_log_that_stdout_goes_to_keeps_its_lines(tmp_path):
    log = tmp_path / "log"
    log.write_text("before\n")
    (tmp_path / "stdout").symlink_to("/dev/stdout")
    code = "import pathlib, sys, mmtune.files; mmtune.files.write_atomically(pathlib.Path(sys.argv[1]), 'rows')"
    with log.open("a") as stdout:
        subprocess.run([sys.executable, "-c", code, tmp_path / "stdout"], stdout=stdout, check=True)
    assert log.read_text() == "before\nrows"
