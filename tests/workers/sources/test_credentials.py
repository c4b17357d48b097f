"""Google's credentials, from a file through a stand-in for the token service to the store's request."""

import json
import os
from urllib.parse import parse_qs

import pytest
from obstore.exceptions import UnauthenticatedError
from obstore.store import from_url

from podline.runner.errors import SetupError
from podline.workers.sources.object_store import credential_provider
from support.cloud.google_cloud import serving

# That is about files from strangers, and this one is the user's own.
pytestmark = pytest.mark.filterwarnings("ignore:The load_credentials_from_dict method is deprecated")

URL = "gs://bucket/model"


@pytest.fixture
def google(tmp_path, monkeypatch):
    """Yields a file of federated credentials, and the tokens that the store has been shown."""
    shown = []

    def answer(request):
        if request.path == "/token":
            form = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())
            if form["subject_token"] != ["from-the-provider"] or not form.get("scope"):
                return 400, {"error": "invalid_grant"}
            return 200, {"access_token": "federated", "expires_in": 3600}
        shown.append(request.headers["Authorization"])
        return 200, "<ListBucketResult></ListBucketResult>"

    for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
        monkeypatch.delenv(name)
    with serving(answer) as address:
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://{address}")
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
        (subject := tmp_path / "subject").write_text("from-the-provider")
        pool = "projects/1/locations/global/workloadIdentityPools/pool/providers/provider"
        content = {
            "type": "external_account",
            "audience": f"//iam.googleapis.com/{pool}",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://{address}/token",
            "credential_source": {"file": str(subject)},
        }
        (file := tmp_path / "federated.json").write_text(json.dumps(content))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        yield file, shown


def list_twice():
    store = from_url(URL, credential_provider=credential_provider(URL))
    return [store.list_with_delimiter()["objects"] for _ in range(2)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_federated_credentials_are_used(google, encoding):
    file, shown = google
    file.write_text(file.read_text(), encoding)
    assert list_twice() == [[], []] and shown == ["Bearer federated"] * 2


def test_gcloud_s_own_file_is_found(google, monkeypatch):
    file, shown = google
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    assert credential_provider(URL) is None  # obstore then asks the metadata service.
    file.rename(file.with_name("application_default_credentials.json"))
    list_twice()
    assert shown == ["Bearer federated"] * 2


@pytest.mark.parametrize(
    ("name", "value", "header"),
    [("GOOGLE_BEARER_TOKEN", "mine", "Bearer mine"), ("GOOGLE_SKIP_SIGNATURE", "true", None)],
)
def test_obstore_s_own_variables_win(google, monkeypatch, name, value, header):
    monkeypatch.setenv(name, value)
    list_twice()
    assert google[1] == [header] * 2


def test_other_stores_are_left_to_obstore(google):
    assert credential_provider("s3://bucket/model") is None


@pytest.mark.parametrize("content", [None, "", "[]", '{"type": "other"}', '{"type": "external_account"}'])
def test_a_bad_file_is_named(google, content):
    file, _ = google
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(SetupError, match=r"credentials from .*federated\.json"):
        credential_provider(URL)


def test_a_refusal_is_explained(google):
    google[0].with_name("subject").write_text("expired")
    with pytest.raises(UnauthenticatedError, match=r"federated\.json gave no token.*invalid_grant"):
        list_twice()
