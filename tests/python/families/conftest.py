import functools

import pytest

from support import llama_cpp
from support.gguf_families import COMPARED, family_folder
from support.harness import codes


@pytest.fixture(scope="session")
def f32(server, tmp_path_factory):
    """A family's F32 file, and the codes of its job's warnings."""

    @functools.cache
    def result(name):
        job = server.run(family_folder(name), format="gguf", scheme="f32")
        folder = server.download(job, tmp_path_factory.mktemp(name))
        return folder / "model.gguf", codes(server.report(job)["warnings"])

    return result


@pytest.fixture(scope="session")
def references(request, tmp_path_factory):
    """The converter's files of the models that the chosen tests ask for."""
    users = [item for item in request.session.items if "references" in item.fixturenames]
    asked = {item.callspec.params.get("name") for item in users if hasattr(item, "callspec")}
    # It knows Granite's layers only as the releases spell them.
    respelled = {"granitemoehybrid": "granitemoehybrid-verbatim"}
    spelled = {name: respelled.get(name, name) for name in COMPARED if name in asked}
    output = tmp_path_factory.mktemp("references")
    llama_cpp.convert([family_folder(name) for name in spelled.values()], output)
    return {name: output / f"{source}.gguf" for name, source in spelled.items()}
