"""Indexes and maps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import net, op

from recaffe.runtime import Workspace

KEYS = {
    "Int": np.int32([7, 5, 9]),
    "Long": np.int64([2**40, 5, -9]),
    "String": np.array([b"a", b"", b"c"], object),
}
# As Caffe2 saved them: a frozen index of 7 and 5, and a map from int32 1 and 3 to int64 5 and 4.
INDEX = b'\n\x01h\x12"std::unique_ptr<caffe2::IndexBase>\x1a\x12\x08\x02\x10\x02"\x02\x07\x05B\x02\x08\x00Z\x04\x08\x00\x10\x02"\x0c2147483647 1'  # noqa: E501
MAP = b'\n\x01m\x12&(std::unordered_map<int32_t, int64_t>)"(\n\x12\x08\x02\x10\x02"\x02\x01\x03B\x02\x08\x00Z\x04\x08\x00\x10\x02\n\x12\x08\x02\x10\nB\x02\x08\x00R\x02\x05\x04Z\x04\x08\x00\x10\x02'  # noqa: E501


def ids_of(workspace, keys):
    workspace.feed_blob("keys", keys)
    workspace.run_operator_once(op("IndexGet", "index keys", "ids"))
    return workspace.fetch_blob("ids").tolist()


@pytest.mark.parametrize(("kind", "keys"), KEYS.items())
def test_an_index_numbers_keys_until_it_is_frozen_and_survives_saving(kind, keys):
    workspace, other = Workspace(), Workspace()
    workspace.run_operator_once(op(f"{kind}IndexCreate", [], "index"))
    assert ids_of(workspace, keys[:0]) == [] and ids_of(workspace, keys[[[1, 0], [1, 1]]]) == [[1, 2], [1, 1]]
    workspace.run_operator_once(op("IndexFreeze", "index", "index"))
    other.deserialize_blob("index", workspace.serialize_blob("index"))
    assert ids_of(workspace, keys) == ids_of(other, keys) == [2, 1, 0]
    other.run_net_once(net(op("IndexStore", "index", "stored"), op("IndexSize", "index", "size")))
    assert other.fetch_blob("stored").tolist() == keys[[1, 0]].tolist() and other.fetch_blob("size") == 3
    other.run_operator_once(op("IndexLoad", "index keys", "index", skip_first_entry=1))
    assert ids_of(other, keys) == [0, 1, 2]


def test_an_index_that_refuses_keys_takes_none_of_them():
    workspace = Workspace()
    workspace.run_operator_once(op("IntIndexCreate", [], "index", max_elements=3))
    for keys, cause in ((KEYS["Int"], "4 elements, and max_elements is 3"), (KEYS["Long"], "keys are int32")):
        with pytest.raises(RuntimeError, match=cause):
            ids_of(workspace, keys)
    assert ids_of(workspace, np.int32([9, 9, 5])) == [1, 1, 2]
    with pytest.raises(RuntimeError, match="only 2 of the 3 keys"):
        workspace.run_operator_once(op("IndexLoad", "index keys", "index"))
    with pytest.raises(RuntimeError, match="'keys' should be an index"):
        workspace.run_operator_once(op("IndexSize", "keys", "size"))


def test_threads_agree_on_the_numbers():
    workspace = Workspace()
    workspace.run_operator_once(op("LongIndexCreate", [], "index"))
    for k in range(4):
        workspace.feed_blob(f"keys{k}", np.random.RandomState(k).permutation(20_000))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                workspace.run_operator_once, (op("IndexGet", f"index keys{k}", f"ids{k}") for k in range(4))
            )
        )
    workspace.run_operator_once(op("IndexStore", "index", "stored"))
    for k in range(4):
        found = workspace.fetch_blob("stored")[workspace.fetch_blob(f"ids{k}") - 1]
        np.testing.assert_array_equal(found, workspace.fetch_blob(f"keys{k}"))


def test_caffe2s_own_index_and_map_load():
    workspace = Workspace()
    workspace.deserialize_blob("index", INDEX)
    assert ids_of(workspace, np.int32([5, 6, 7])) == [2, 0, 1]
    workspace.deserialize_blob("map", MAP)
    workspace.run_operator_once(op("MapToKeyValue", "map", "k v"))
    assert workspace.fetch_blob("k").tolist() == [1, 3] and workspace.fetch_blob("v").tolist() == [5, 4]
    with pytest.raises(RuntimeError, match="damaged index"):
        workspace.deserialize_blob("index", INDEX[:-1] + b"x")


@pytest.mark.parametrize(("key_type", "value_type"), [("i4", "i8"), ("i8", "i4")])
def test_a_map_keeps_its_types_and_a_keys_first_value(key_type, value_type):
    workspace = Workspace()
    workspace.feed_blob("k", np.array([3, 1, 3], key_type))
    workspace.feed_blob("v", np.array([4, 5, 6], value_type))
    workspace.run_net_once(net(op("KeyValueToMap", "k v", "map"), op("CreateMap", [], "empty")))
    workspace.deserialize_blob("map", workspace.serialize_blob("map"))
    workspace.run_net_once(net(op("MapToKeyValue", "map", "k v"), op("MapToKeyValue", "empty", "none no")))
    keys, values = workspace.fetch_blob("k"), workspace.fetch_blob("v")
    assert (keys.tolist(), values.tolist(), keys.dtype, values.dtype) == (
        [1, 3],
        [5, 4],
        key_type,
        value_type,
    )
    assert workspace.fetch_blob("none").shape == (0,)
