"""Whether code is an Ultralytics release's own goes by its content alone."""

import functools
import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import wrapt
from ultralytics.data import base
from ultralytics.utils import loss, metrics

from yolotune.inputs import installed, upstream
from yolotune.inputs.definitions import definitions
from yolotune.training.usercode import origin
from yolotune.training.usercode.dependencies import Code, Dependencies

SOURCE = '''
LIMIT = 3

class Box:
    @staticmethod
    def area(width: float, height=1) -> float:
        """Its area."""
        return f"{width * height:>{LIMIT}}"
'''


def hashes(text):
    return [each.hash for each in definitions(text.encode())]


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("\n", "\r\n", True),
        ("\nLIMIT", "\ufeff# coding: utf-8\nimport os\nLIMIT", True),
        ("Its area.", "Die Fläche.", True),
        ("width: float", "width", True),
        ("height=1)", "height = 1,  # rows\n)", True),
        ("width * height", "width + height", False),
        ("height=1", "height=2", False),
        ("staticmethod", "classmethod", False),
        ("LIMIT = 3", "LIMIT = 4", False),
        ("class Box", "class Crate", False),
    ],
)
def test_a_hash_follows_what_code_does_and_not_how_it_is_written(old, new, same):
    assert (hashes(SOURCE.replace(old, new)) == hashes(SOURCE)) == same


def test_hashes_are_those_that_were_shipped_and_cover_the_installed_release():
    assert hashes(SOURCE) == ["46e4840a36", "949b8960c8"]
    source = (installed.package_dir() / "nn" / "modules" / "conv.py").read_bytes()
    known = [each.hash in upstream._shipped() for each in definitions(source)]
    assert sum(known) > 0.9 * len(known)  # a release that is newer than the hashes has changed some


def changed_in_a_copy(folder, direct_url=False):
    """With `direct_url`, pip has installed the copy, and its RECORD vouches for every file."""
    if direct_url:
        info = shutil.copytree(metadata.distribution("ultralytics")._path, folder / "ultralytics-8.4.0.dist-info")
        hashed = "import json; from yolotune.inputs import upstream; print(json.dumps(upstream.unrecorded_files()))"
        edited = json.loads(subprocess.check_output([sys.executable, "-c", hashed], cwd=folder))
        with (info / "RECORD").open("a") as record:
            record.writelines(f"{name},sha256={value},1\n" for name, value in edited.items())
        (info / "direct_url.json").write_text('{"url": "file:///fork", "dir_info": {}}')
    listing = "import json; from yolotune.inputs import upstream as u; "
    listing += "print(json.dumps([n for f in u.unrecorded_files() for d in u.changed_in(f) for n in d.names]))"
    return json.loads(subprocess.check_output([sys.executable, "-c", listing], cwd=folder))


@pytest.mark.parametrize("direct_url", [False, True], ids=["beside the script", "installed from a folder"])
def test_in_a_checkout_only_the_edited_definitions_are_the_users(tmp_path, direct_url):
    copy = shutil.copytree(installed.package_dir(), tmp_path / "ultralytics")
    if upstream.is_changed() or not all(
        e.hash in upstream._shipped() for e in definitions((copy / "__init__.py").read_bytes())
    ):
        pytest.skip("this release is newer than the shipped hashes")
    for file in copy.rglob("*.py"):  # as git checks them out on Windows
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert changed_in_a_copy(tmp_path) == []
    file = copy / "utils" / "loss.py"
    file.write_bytes(file.read_bytes().replace(b"return loss_iou, loss_dfl", b"return 2 * loss_iou, loss_dfl", 1))
    assert changed_in_a_copy(tmp_path, direct_url) == ["BboxLoss.forward"]


def compiled_into_its_module():
    exec("def bbox_iou(*args, **options): return 0", vars(metrics), found := {})
    return found["bbox_iou"]


@pytest.mark.parametrize(
    "replacement",
    [
        lambda: functools.wraps(metrics.bbox_iou)(lambda *args: None),
        lambda: wrapt.FunctionWrapper(metrics.bbox_iou, lambda plain, _, args, options: plain(*args, **options)),
        lambda: functools.partial(metrics.bbox_iou, eps=1.0),
        lambda: functools.cache(lambda *args: None),
        lambda: metrics.probiou,
        lambda: mock.Mock(),
        lambda: max,
        compiled_into_its_module,
    ],
    ids=[
        "wraps",
        "a proxy",
        "a partial",
        "a library's wrapper",
        "another upstream one",
        "a mock",
        "a built-in",
        "exec",
    ],
)
def test_each_way_to_replace_a_function_is_noticed_and_so_is_its_return(replacement):
    code = Dependencies(lambda: [Code(loss.BboxLoss, ["forward"])])
    assert code.reason() is None and code.reason() is None and code.searches == 1
    with mock.patch.object(loss, "bbox_iou", replacement()):
        assert code.reason() == "ultralytics.utils.loss.bbox_iou is not as Ultralytics released it."
    assert code.reason() is None


def test_a_subclass_counts_only_by_the_methods_that_are_reached():
    class Mine(base.BaseDataset):
        def get_labels(self):
            return []

    dataset = object.__new__(Mine)
    assert not Dependencies(lambda: [Code(dataset, ["load_image"])]).users_code()
    Mine.im_files = property(lambda self: [])
    assert Dependencies(lambda: [Code(dataset, ["load_image"])]).reason().startswith("Mine.im_files")


def test_a_path_that_looks_like_ultralytics_makes_no_code_upstream():
    file = str(Path(installed.package_dir()) / "data" / "base.py")
    exec(compile("def load_image(): pass", file, "exec"), found := {"__name__": "__main__"})
    assert origin.is_upstream(base.BaseDataset.load_image) and not origin.is_upstream(found["load_image"])
