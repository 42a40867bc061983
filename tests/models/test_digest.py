import os

import pytest

from tensorfold.models.digest import weights_digest


def test_a_file_is_hashed_once_and_again_when_it_changes_in_place(tmp_path):
    path, hashed = tmp_path / "model.safetensors", []
    path.write_bytes(b"weights")
    first = weights_digest([path], hashed.append)
    assert (weights_digest([path], hashed.append), len(hashed)) == (first, 1)

    path.write_bytes(b"Weights")
    os.utime(path, (1, 1))
    assert weights_digest([path]) != first


@pytest.mark.parametrize("in_shared_store", [False, True])
def test_a_copy_has_the_digest_of_the_hubs_own_file(tmp_path, in_shared_store):
    blob = tmp_path / "blobs" / "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # SHA-256 of "abc"
    blob.parent.mkdir()
    if in_shared_store:
        blob.symlink_to(tmp_path / ("0" * 64))
    for path in (blob, tmp_path / "copy"):
        path.write_bytes(b"abc")
    (tmp_path / "link").symlink_to(blob)
    hashed = []
    assert weights_digest([tmp_path / "link"], hashed.append) == weights_digest([tmp_path / "copy"])
    assert not hashed
