"""The cluster is the one that kubectl would use. Nothing here contacts one."""

import json
import os

import kubernetes
import pytest

from trainquake import Profile
from trainquake.backends import kubeconfig
from trainquake.errors import BackendError


def write(path, *names, user=None, **more):
    config = {
        "contexts": [
            {"name": name, "context": {"cluster": name, "user": "me", "namespace": f"of-{name}"}}
            for name in names
        ],
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}} for name in names],
        "users": [{"name": "me", "user": user or {"token": "hush"}}],
    }
    path.write_text(json.dumps(config | {key.replace("_", "-"): value for key, value in more.items()}))
    return str(path)


def load(**table):
    access = kubeconfig.load(Profile(backend="kubernetes", kubernetes=table).kubernetes)
    return access.configuration.host, access.namespace


@pytest.mark.parametrize("current", [{}, {"current_context": ""}, {"current_context": "gone"}])
def test_a_context_that_is_given_needs_no_current_one(tmp_path, current):
    path = write(tmp_path / "config", "a", "b", **current)
    assert load(kubeconfig=path, context="b") == ("https://b.invalid", "of-b")


@pytest.mark.parametrize(("context", "said"), [(None, "no current context"), ("c", "no context 'c'")])
def test_a_missing_context_is_named_with_those_that_there_are(tmp_path, context, said):
    with pytest.raises(BackendError, match=f"has {said}; set kubernetes.context to a or b$"):
        load(kubeconfig=write(tmp_path / "config", "a", "b"), context=context)


def test_of_several_files_the_first_with_a_current_context_wins(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    files = [str(tmp_path / "empty"), str(tmp_path / "absent")]
    files += [write(tmp_path / name, name, current_context=name) for name in ("test", "production")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(files))
    assert load() == ("https://test.invalid", "of-test")


def test_a_file_that_cannot_be_read_is_not_quoted(tmp_path):
    (tmp_path / "config").write_text("token: hush: [")
    with pytest.raises(BackendError, match="is not YAML") as refused:
        load(kubeconfig=str(tmp_path / "config"))
    assert "hush" not in str(refused.value)


def test_a_client_that_is_too_old_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "__version__", "36.0.0")
    with pytest.raises(BackendError, match=r"client 36.0.0 is too old: pip install 'kubernetes>=37'"):
        load(kubeconfig=write(tmp_path / "config", "a"), context="a")


def test_a_login_program_cannot_block_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "LOGIN_WAIT", 0.2)
    user = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sleep", "args": ["3"]}}
    with pytest.raises(BackendError, match="gave no credentials in"):
        load(kubeconfig=write(tmp_path / "config", "a", user=user), context="a")
