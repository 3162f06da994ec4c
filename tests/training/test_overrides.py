"""An override answers for one object, and its class stays the same for everyone else."""

import copy
import pickle
from unittest import mock

import cloudpickle

from yolotune.training.overrides import mend_seams, override


class Thing:
    built_in = len

    def method(self):
        return "plain"


def test_other_objects_and_the_class_are_unchanged():
    one, method = Thing(), Thing.method
    for name in ("method", "built_in", "added"):
        override(one, name, "ours")
        assert getattr(one, name) == "ours"
    for other in (Thing(), copy.copy(one), copy.deepcopy(one)):
        assert other.method() == "plain" and other.built_in is len and not hasattr(other, "added")
    assert Thing.method is method and not hasattr(Thing, "added")


def test_an_added_name_does_not_hide_a_later_base_class():
    class Later:
        added = "theirs"

    class Both(Thing, Later):
        pass

    override(Thing(), "added", "ours")
    assert Both().added == Both.added == "theirs"


def test_a_copys_override_leaves_the_originals_alone():
    override(one := Thing(), "method", "first")
    override(other := copy.copy(one), "method", "second")
    assert (one.method, other.method) == ("first", "second")


def test_it_arrives_in_a_process_whose_class_has_no_seam():
    override(one := Thing(), "sent", "ours")
    pickled = pickle.dumps(one)
    del Thing.sent
    assert pickle.loads(pickled).sent == "ours"


def test_a_class_that_is_sent_by_value_keeps_its_methods():
    class Local:
        method, static = Thing.method, staticmethod(len)

    for name in ("method", "static"):
        override(Local(), name, "ours")
    other = cloudpickle.loads(cloudpickle.dumps(Local))()
    assert (other.method(), other.static("ab")) == ("plain", 2)


def test_it_is_back_after_a_patch_has_been_undone_and_not_before():
    one, method = Thing(), Thing.method
    override(one, "method", "ours")
    Thing.method = lambda self: "patched"
    mend_seams()
    assert one.method() == "patched"
    Thing.method = method
    mend_seams()
    assert one.method == "ours"


def test_a_mock_can_be_modelled_on_the_method():
    other = Thing()
    override(Thing(), "method", "ours")
    with mock.patch.object(Thing, "method", autospec=True, side_effect=Thing.method) as spy:
        assert other.method() == "plain"
    spy.assert_called_once_with(other)
