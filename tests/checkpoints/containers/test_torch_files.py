"""Files of `torch.save`, read without PyTorch and without running them."""

import collections
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from keras_vit.checkpoints import CheckpointError, limits, read
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.containers.tensor import under
from tests.checkpoints.samples import VIT, assert_same_arrays, random_checkpoint, save_quietly

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.one_backend
both_layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "stream"])


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_parameters_and_dtypes(tmp_path, zipped, protocol):
    base = torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(0))
    state = collections.OrderedDict(
        whole=base,
        permuted=base.permute(2, 0, 1),
        sliced=base[2:, 1::3, 2],
        expanded=base[1, 1].expand(4, 4),
        parameter=torch.nn.Parameter(base[0] + 1),
        half=base.half()[2:],
        bfloat=base.bfloat16().transpose(0, 1),
        double=base.double(),
    )
    path = tmp_path / "model.pth"
    torch.save(
        {"state_dict": state, "best": torch.tensor(3)},
        path,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    tensors = under("state_dict.", open_container(path).tensors)
    assert list(tensors) == list(state)
    for name, value in state.items():
        expected = value.detach().float().numpy()
        np.testing.assert_array_equal(tensors[name].read(), expected, strict=True)
        np.testing.assert_array_equal(tensors[name].read(1, 2), expected[len(expected) // 2 :])


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_names_anything_else_is_passed_over_and_not_run(tmp_path, zipped, protocol):
    options = dict(pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    content = {
        "model": {"a": torch.ones(2)},
        "extra": MakesAFolder(tmp_path / "ran"),
        "b": torch.nn.Linear(2, 2),
    }
    torch.save(content, tmp_path / "model.bin", **options)
    assert list(open_container(tmp_path / "model.bin").tensors) == ["model.a", "b.weight", "b.bias"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (b"\x80\x02(icollections\nOrderedDict\n.", "instruction INST"),
        (b"\x80\x02\x82\x01.", "instruction EXT1"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "holds no tensors"),
        (b"\x80\x02" + b"N" * limits.PICKLE_STEPS + b".", "more instructions than the limit"),
        (b"\x80\x04\x8e" + (2**50).to_bytes(8, "little"), "malformed"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "holds no tensors"),
        (pickle.dumps({"a": [1]}, 2), "holds no tensors"),
    ],
    ids=["instance", "extension", "huge memo", "endless", "huge bytes", "deep key", "list"],
)
def test_odd_pickles(tmp_path, program, cause):
    with zipfile.ZipFile(tmp_path / "model.bin", "w") as archive:
        archive.writestr("model/data.pkl", program)
    with pytest.raises(CheckpointError, match=cause):
        read(tmp_path / "model.bin")


@both_layouts
def test_truncated_files_and_views_of_absurd_size(tmp_path, zipped):
    path = tmp_path / "model.bin"
    torch.save({"a": torch.ones(1).expand(2**20, 2**20)}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(CheckpointError, match="claims 4,398,046,511,104 bytes"):
        read(path)
    torch.save({"a": torch.ones(1000)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="truncated"):
        read(path)


def test_a_bin_checkpoint_is_read_where_torch_cannot_be_imported(tmp_path, monkeypatch):
    checkpoint = random_checkpoint(VIT)
    weights = save_quietly(checkpoint, tmp_path, "transformers") / "model.safetensors"
    state = {name: torch.from_numpy(array) for name, array in safetensors.numpy.load_file(weights).items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    weights.unlink()
    with monkeypatch.context() as patch:
        for module in [name for name in sys.modules if name.partition(".")[0] == "torch"]:
            patch.setitem(sys.modules, module, None)
        arrays = dict(read(tmp_path).arrays)
    assert_same_arrays(arrays, checkpoint.arrays)
