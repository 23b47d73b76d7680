"""What castref writes destroys nothing of the user's, and names nothing on their machine."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import castref
from castref import CastrefError
from castref.model import DEMO
from castref.quality import OWN_TEXT, without_paths
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import hub_id, open_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
CAST = (FIXTURES / "version2/features.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["thesis.txt", "thesis", "model.safetensors"])
def test_convert_replaces_another_program_s_file_only_by_force(run, folder, tmp_path, name):
    out = tmp_path / name
    out.write_bytes(earlier := (folder / name).read_bytes() if name == "model.safetensors" else b"My thesis: castref")
    assert "--force" in run("convert", "--model", folder, "--out", out, status=1)[1]
    assert out.read_bytes() == earlier
    run("convert", "--model", folder, "--out", out, "--force", "--dtype", "int8")
    assert open_checkpoint(out).format.name == "int8"


@pytest.mark.parametrize(
    "earlier",
    [CAST, CAST[:-99], CAST[:-9] + b"\1" * 9, (FIXTURES / "version1/f32.safetensors").read_bytes(), b""],
    ids=["whole", "cut off", "damaged", "version 1", "empty"],
)
def test_a_cast_file_is_replaced(folder, tmp_path, earlier):
    (out := tmp_path / "smol-1.7b").write_bytes(earlier)
    castref.convert(folder, out, "int8")
    assert open_checkpoint(out).config == open_checkpoint(folder).config


@pytest.mark.parametrize(
    ("name", "force"), [("x.gguf", False), ("x.GGUF", True), ("x.bin", True), ("x.json", False), ("x.txt", False)]
)
def test_a_name_that_promises_another_format_is_refused(folder, tmp_path, name, force):
    with pytest.raises(CastrefError, match=r"give a name that ends in \.safetensors"):
        castref.convert(folder, tmp_path / name, force=force)
    assert not any(tmp_path.iterdir())


def test_force_never_replaces_the_model_being_read(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (picture := tmp_path / "cast.png").write_bytes(CAST)
    for write in (
        lambda: castref.convert(copy, copy / "model.safetensors", force=True),
        lambda: castref.convert(copy, copy / "config.json", force=True),
        lambda: castref.inspect(picture, plot=picture, force=True),
    ):
        with pytest.raises(CastrefError, match="would replace the model being read"):
            write()


@pytest.mark.parametrize("format", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_castref_s_own_picture(run, folder, tmp_path, format):
    flags = ("inspect", "--model", folder, "--plot", path := tmp_path / f"a.{format}")
    Figure((1, 1)).savefig(theirs := io.BytesIO(), format=format)
    path.write_bytes(theirs.getvalue())
    assert "--force" in run(*flags, status=1)[1]
    assert path.read_bytes() == theirs.getvalue()
    run(*flags, "--force")
    run(*flags)
    assert str(folder.parent).encode() not in path.read_bytes()
    path.write_bytes(b"%PDF-1.5\n% a thesis that embeds the picture\n" + path.read_bytes())
    assert "--force" in run(*flags, status=1)[1]


@pytest.mark.parametrize("name", ["/home/alice/base", "alice/base", "../alice", "C:\\alice\\base"])
@pytest.mark.parametrize("key", ["teacher", "fine_tuned_from"])
def test_convert_and_export_drop_the_paths_of_an_older_file(folder, tmp_path, monkeypatch, key, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    casting = {key: {"name": name, "fingerprint": "0a"}, "quality": {"kl": 0.1, "text": "/home/alice/diary.txt"}}
    write_cast_file(old := tmp_path / "old", replace(open_checkpoint(folder), casting=casting))
    castref.convert(old, tmp_path / "same")
    castref.convert(old, tmp_path / "int8", "int8")
    castref.export(old, tmp_path / "export")
    for file in (tmp_path / "same", tmp_path / "int8", *(tmp_path / "export").iterdir()):
        assert b"alice" not in file.read_bytes()
        assert str(tmp_path.parent).encode() not in file.read_bytes()
    expected = {key: {"fingerprint": "0a"}, "quality": {"kl": 0.1, "text": OWN_TEXT}}
    assert open_checkpoint(tmp_path / "same").casting == open_checkpoint(tmp_path / "export").casting == expected


def test_a_hub_id_is_kept_and_credited_in_the_card(folder, tmp_path):
    teacher = {"hub_id": "owner/name@v2", "fingerprint": "0a"}
    casting = {"teacher": teacher, "quality": {"text": "held-out text sampled from the original model"}}
    write_cast_file(tmp_path / "cast", replace(open_checkpoint(folder), casting=casting))
    castref.export(tmp_path / "cast", tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["casting"] == casting
    assert "from `owner/name`, whose licence applies" in (tmp_path / "export/README.md").read_text()


def test_a_local_path_is_no_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [hub_id(name) for name in ("models/base", "a/b@v1:c.safetensors")] == ["models/base", "a/b@v1:c.safetensors"]
    Path("models/base").mkdir(parents=True)
    assert {hub_id(name) for name in ("models/base", Path("a/b"), "a/b.safetensors", "/a/b", "base")} == {None}


def test_the_bundled_model_is_its_own_teacher():
    casting = open_checkpoint(DEMO).casting
    assert (casting["teacher"], without_paths(casting)) == (None, casting)
