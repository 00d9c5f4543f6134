import shutil

import pytest

from tests.fuzz.scene import Scene
from tests.fuzz.trials import Trials


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    return Scene(tmp_path_factory.mktemp("scene"))


@pytest.fixture
def trials(tmp_path):
    return Trials(tmp_path)


@pytest.fixture
def fresh(tmp_path):
    """Gives an empty folder, or a copy of one, in place of the last of that name."""

    def make(name, original=None):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        if original:
            return shutil.copytree(original, tmp_path / name)
        (tmp_path / name).mkdir()
        return tmp_path / name

    return make
