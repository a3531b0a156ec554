"""Photo and result directories, and path confinement in the nodes that use them."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError

import pytest
from PIL import Image

from comfy_server import PromptError
from comfyui_plumbline.image_io.batch_directory import PhotoDirectory
from comfyui_plumbline.image_io.paths import RootDirectories, sanitize_filename
from comfyui_plumbline.image_io.results import ResultDirectory
from comfyui_plumbline.image_io.source import SourceMetadata
from comfyui_plumbline.utils.messages import capture_messages


@pytest.fixture
def roots(tmp_path):
    return RootDirectories(*(tmp_path / kind for kind in ("input", "output", "temp")))


def write_photos(directory, *names, color="red"):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (24, 16), color).save(directory / name, "PNG")


def read_log(directory):
    return [row[1:] for row in csv.reader((directory / "log.csv").read_text("utf-8-sig").splitlines(keepends=True))]


def test_photos_are_sorted_naturally_and_unsupported_files_are_reported(roots):
    names = ["2.png", "10.JPG", "a.jpg", "a.png", "a 2.tif", "B.webp", "IMG_9.jpg", "img_10.jpg", "été.jpg"]
    write_photos(roots.input / "shoot", *names, "._a.jpg", "Thumbs.db", "a.xmp", "a.CR3")
    write_photos(roots.input / "shoot" / "inner.jpg", "deeper.jpg")
    directory = PhotoDirectory.from_name(roots, "shoot")
    with capture_messages() as messages:
        assert [directory.load_photo(index).source.name for index in range(1, 10)] == names
    assert messages[1].endswith("HEIC: a.CR3.")
    with pytest.raises(ValueError, match="has 9 photos"):
        directory.load_photo(10)
    with pytest.raises(ValueError, match="input directory contains: shoot"):
        PhotoDirectory.from_name(roots, "shot")


def test_user_paths_are_normalized_and_validated(roots):
    day = roots.input / "shoot" / "day 1"
    for user_path in ("shoot/day 1", "shoot\\day 1\\", " ./shoot//day 1/ \r\n", f'"{day}"', "shoot/day 1 [input]"):
        assert roots.resolve_read_path(user_path) == day
    assert roots.resolve_read_path("done [output]") == roots.resolve_output_directory("done") == roots.output / "done"
    for user_path in ("a:b", "what?", "nul", "a/COM1.x", "a./b"):
        with pytest.raises(ValueError, match=r"Windows|outside"):
            roots.resolve_output_directory(user_path)
    assert [sanitize_filename(name) for name in ("aux", "a*b ", "auxiliary", "été")] == [
        "aux_",
        "a_b_",
        "auxiliary",
        "été",
    ]


def test_paths_outside_root_directories_are_rejected(roots, tmp_path):
    write_photos(tmp_path / "private", "a.png")
    for user_path in ("../private", "a/../../private", "..\\private", str(tmp_path / "private"), "../input2", "a\0"):
        for resolve in (
            roots.resolve_read_path,
            roots.resolve_output_directory,
            lambda name: roots.resolve_read_path(f"{name} [output]"),
        ):
            with pytest.raises(ValueError, match="is outside"):
                resolve(user_path)


def test_symlinks_outside_root_directories_are_rejected(roots, tmp_path):
    write_photos(tmp_path / "private", "a.png")
    write_photos(roots.input / "shoot")
    try:
        (roots.input / "out").symlink_to(tmp_path / "private")
    except OSError:
        pytest.skip("Creating symbolic links requires a privilege on Windows.")
    (roots.input / "shoot" / "a.png").symlink_to(tmp_path / "private" / "a.png")
    with pytest.raises(ValueError, match="is outside"):
        PhotoDirectory.from_name(roots, "out")
    with pytest.raises(ValueError, match="points outside"):
        PhotoDirectory.from_name(roots, "shoot").load_photo(1)


def test_concurrent_writers_do_not_overwrite_files(roots):
    results, contents = ResultDirectory(roots.output), [b"%d" % number for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda data: results.write_file(data, ".png", SourceMetadata("a.b.jpg")), contents))
    assert [path.read_bytes() for path in paths] == contents
    assert {path.name for path in paths} == {"a.b.png", *(f"a.b ({number}).png" for number in range(2, 13))}


def test_result_matches_only_its_source_photo_while_it_exists(roots):
    write_photos(roots.input / "monday", "a.jpg", "a.png", "a (2).jpg", "by hand.jpg")
    write_photos(roots.input / "tuesday", "a.jpg", color="blue")
    monday, results = PhotoDirectory.from_name(roots, "monday"), ResultDirectory(roots.output)
    saved_paths = [results.write_file(b"result", ".png", monday.load_photo(1).source) for _ in range(2)]
    write_photos(roots.output, "By Hand.png")
    assert saved_paths[1].name == "a (2).png" and monday.list_pending_indices(results) == [2, 3]
    assert PhotoDirectory.from_name(roots, "tuesday").list_pending_indices(results) == [1]
    for path in saved_paths:
        path.unlink()
    assert monday.list_pending_indices(results) == [1, 2, 3]
    with pytest.raises(ValueError, match="also the photos' directory"):
        PhotoDirectory.from_name(roots, "[output]").list_pending_indices(results)


def test_log_escapes_formulas_and_falls_back_when_locked(roots, monkeypatch):
    results = ResultDirectory(roots.output)
    results.append_log("=été, 1.jpg", "-1.png", 'Warning: "a"\nb')
    results.append_log("b.jpg", "b.jpg", "")
    assert read_log(roots.output)[1:] == [["'=été, 1.jpg", "'-1.png", 'Warning: "a"\nb'], ["b.jpg", "b.jpg", ""]]

    def open_unless_locked(path, *args, original_open=Path.open, **kwargs):
        if path.name == "log.csv":
            raise PermissionError
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_unless_locked)
    results.append_log("c.jpg", "c.jpg", "")
    assert "c.jpg" in (roots.output / "log (2).csv").read_text("utf-8")


def test_unreadable_file_fails_only_its_prompt_and_verdicts_are_logged(server):
    photos, output_directory = server.client.base / "input" / "mixed", server.client.base / "output" / "mixed"
    write_photos(photos, "1.png", "3.png")
    (photos / "2.png").write_text("not an image")

    def run_prompt(index):
        graph = server.create_graph()
        image, source = graph.PlumblineLoadFolder(folder="mixed", index=index, skip_done_in="mixed")
        graph.PlumblineSavePhoto(
            images=image, source=source, folder="mixed", verdict=graph.PrimitiveString(value="light")
        )
        graph.run_and_capture()
        return graph.get_messages("PlumblineLoadFolder")

    assert run_prompt(1) == "1 of 3: 1.png"
    with pytest.raises(PromptError, match=r"2\.png is not a JPEG"):
        run_prompt(2)
    assert run_prompt(3) == "3 of 3: 3.png" and "it has a result" in run_prompt(3)
    write_photos(photos, "2.png")
    assert run_prompt(2) == "2 of 3: 2.png"
    rows = read_log(output_directory)
    assert rows[:2] == [["photo", "result", "verdict"], ["1.png", "1.png", "light"]] and "not a JPEG" in rows[2][2]
    assert sorted(path.name for path in output_directory.glob("*.png")) == ["1.png", "2.png", "3.png"]
    assert json.loads(Image.open(output_directory / "2.png").info["prompt"])["1"]["inputs"]["index"] == 2


def test_nodes_and_routes_reject_paths_outside_root_directories(server):
    base = server.client.base
    write_photos(base / "private", "a.png")
    for loader, inputs, directory in [
        ("PlumblineLoadPhoto", {"image": "../private/a.png"}, "fine"),
        ("PlumblineLoadFolder", {"folder": str(base / "private")}, "fine"),
        ("EmptyImage", {}, "../private"),
    ]:
        graph = server.create_graph()
        graph.PlumblineSavePhoto(images=getattr(graph, loader)(**inputs), folder=directory)
        with pytest.raises(PromptError, match="is outside"):
            graph.run_and_capture()
    for route in ("view?photo=../private/a.png", "rest?folder=../private&results=fine"):
        with pytest.raises(HTTPError, match="400"):
            server.client.request(f"/plumbline/{route}")
    assert len(list((base / "private").iterdir())) == 1 and not (base / "output" / "fine").exists()
