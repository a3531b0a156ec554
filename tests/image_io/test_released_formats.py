"""Files as release 0.3.0 wrote them. The fixtures are literal, so that a change to both reader and writer fails."""

import csv

from comfyui_plumbline.image_io.results import ResultDirectory
from comfyui_plumbline.image_io.source import SourceMetadata, compute_content_hash

LEDGER = (
    b'\n["\\u00e9t\\u00e9.png", "\\u00e9t\\u00e9.jpg", "2f1024849652f8bf"]'
    b'\n["\\u00e9t\\u00e9 (2).png", "\\u00e9t\\u00e9.jpg", "80882a02abca527a"]'
)
LOG = (
    b"\xef\xbb\xbftime,photo,result,verdict\r\n"
    b'2027-01-08 14:46:30,\xc3\xa9t\xc3\xa9.jpg,\xc3\xa9t\xc3\xa9.png,"part: Took 3%, aligned."\r\n'
)
LOCK_NAME = "16c4dd608a7a9dd8.lock"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_released_ledger_is_read_and_appended(tmp_path):
    results = ResultDirectory(tmp_path / "output")
    write_file(tmp_path / "output" / ".plumbline" / "ledger.jsonl", LEDGER)
    for name in ("été.png", "été (2).png"):
        write_file(tmp_path / "output" / name, b"result")
    photos = [write_file(tmp_path / day / "été.jpg", day.encode()) for day in ("monday", "tuesday", "wednesday")]
    assert results.find_pending(photos) == photos[2:]
    assert (
        results.write_file(b"result", ".png", SourceMetadata("été.jpg", compute_content_hash(photos[2]))).name
        == "été (3).png"
    )
    assert results.find_pending(photos) == []


def test_claim_uses_released_lock_file_name(tmp_path):
    lock = ResultDirectory(tmp_path).claim_photo(write_file(tmp_path / "monday" / "été.jpg", b"monday"))
    lock.release()
    assert lock.lock_file == str(tmp_path / ".plumbline" / LOCK_NAME)


def test_released_log_is_appended_with_same_columns_and_encoding(tmp_path):
    (tmp_path / "log.csv").write_bytes(LOG)
    ResultDirectory(tmp_path).append_log("b.jpg", "b.png", "light")
    assert (tmp_path / "log.csv").read_bytes().startswith(LOG)
    with (tmp_path / "log.csv").open(encoding="utf-8-sig", newline="") as log:
        old_row, new_row = csv.DictReader(log)
    assert old_row["photo"] == "été.jpg" and new_row["time"][:4].isdigit()
    assert (new_row["photo"], new_row["result"], new_row["verdict"]) == ("b.jpg", "b.png", "light")
