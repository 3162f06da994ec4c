"""An override answers for one object, and its class stays the same for everyone else."""

import copy
import pickle

from yolotune.training.overrides import override


class Thing:
    built_in = len

    def method(self):
        return "plain"


def test_other_objects_and_the_class_are_unchanged():
    one, method = Thing(), Thing.method
    for name in ("method", "built_in", "added"):
        override(one, name, "ours")
        assert getattr(one, name) == "ours"
    for other in (Thing(), copy.copy(one)):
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
