"""`Bucket` against moto on loopback, and the settings that it takes from the environment."""

import sys
import traceback
import urllib.request

import pytest

from quadtone.api.object_store import Bucket, StoreError, is_object_url
from quadtone.api.store_errors import describe_failure
from quadtone.api.store_settings import open_store
from support.buckets import SECRET, clear_cloud_variables, serve_bucket


@pytest.fixture
def store(monkeypatch):
    with serve_bucket(monkeypatch) as store:
        yield store


@pytest.fixture
def environment(monkeypatch):
    """Set only the given cloud variables. Tests that use this read settings, and send nothing."""
    clear_cloud_variables(monkeypatch)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize("scheme", ["s3", "gs"])  # Google's XML API is S3's for these calls
def test_objects_are_written_listed_read_and_deleted(store, scheme):
    store.write("a b-other/x", b"beside the prefix")
    bucket = Bucket(f"{scheme}://{store.name}/a b/")
    name = "día/50% #1+[2]?.png"
    bucket.check_writable()
    bucket.put(name, b"picture", "image/png")
    assert store.keys() == {f"a b/{name}", "a b-other/x"}
    assert store.puts[f"a b/{name}"] == 1
    assert bucket.list() == bucket.list("día") == {name: 7}
    assert bucket.get(name) == b"picture"
    assert bucket.size(name) == 7
    bucket.delete(name)
    bucket.delete(name)
    assert not bucket.exists(name)
    with pytest.raises(StoreError, match="it does not exist") as caught:
        bucket.get(name)
    assert caught.value.missing


def test_a_large_object_is_written_once_with_its_type(store):
    data = bytes(6 * 2**20)
    Bucket(store.url).put("a.mp4", data, "video/mp4")
    assert store.read("a.mp4") == data
    assert store.content_type("a.mp4") == "video/mp4"
    assert store.puts == {"a.mp4": 1}


def test_only_the_first_writer_creates_an_object(store):
    bucket = Bucket(store.url)
    assert bucket.create("a", b"one")
    assert not bucket.create("a", b"two")
    assert bucket.create("a", b"one")  # as after a lost answer
    assert store.puts == {"a": 1}


def test_a_conflict_of_writes_is_not_taken_for_an_object(store):
    store.conflicts = True
    with pytest.raises(StoreError, match="another write to it is under way") as caught:
        Bucket(store.url).create("a", b"one")
    assert caught.value.outage


def test_an_object_that_cannot_be_listed_is_named_as_the_cause(store):
    store.write("out/logs//a", b"")
    with pytest.raises(StoreError, match=r"cannot list .*/out: an object's name there has `//`"):
        Bucket(store.url).list("out")


def test_a_name_like_a_metadata_service_s_path_is_only_a_name(store):
    assert not Bucket(store.url).exists("faces/metadata/identity/a.png")


def test_a_signed_link_gives_the_object(store):
    store.write("results/a.png", b"picture")
    link = Bucket(f"{store.url}/results").signed_url("a.png", 60)
    assert link.startswith(f"{store.endpoint}/")
    assert "X-Amz-Expires=60" in link
    with urllib.request.build_opener().open(link) as response:
        assert response.read() == b"picture"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize(
    ("switch", "cause", "outage"),
    [("outage", "unavailable .HTTP 503", True), ("denied", "denied .HTTP 403 AccessDenied", False)],
)
def test_an_outage_is_told_from_a_refusal(store, scheme, switch, cause, outage):
    setattr(store, switch, True)
    with pytest.raises(StoreError, match=f"cannot write {scheme}://.*/a: .*{cause}") as caught:
        Bucket(f"{scheme}://{store.name}").put("a", b"")
    assert caught.value.outage == outage
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_has_stopped_is_an_outage(monkeypatch):
    with serve_bucket(monkeypatch) as store:
        bucket = Bucket(store.url)
    with pytest.raises(StoreError, match="refused the connection") as caught:
        bucket.list()
    assert caught.value.outage


@pytest.mark.parametrize("call", [Bucket.check_writable, Bucket.list])
def test_a_bucket_that_does_not_exist_is_a_refusal(store, call):
    with pytest.raises(StoreError, match="s3://absent/x: the bucket does not exist") as caught:
        call(Bucket("s3://absent/x"))
    assert not caught.value.outage


@pytest.mark.parametrize(
    "url", ["s3://", "s3://key:hidden@b/x", "az://b/x?sig=hidden", "s3://b/../x", "gs://b//x"]
)
def test_a_bad_url_is_refused_without_its_secret(url):
    with pytest.raises(StoreError) as caught:
        Bucket(url)
    assert "hidden" not in str(caught.value)


def test_urls_are_recognised():
    assert is_object_url("S3://b")
    assert not is_object_url("https://b/x")


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(StoreError, match="needs the `storage` extra"):
        Bucket("s3://b")


def test_an_aws_profile_is_refused(environment):
    environment(AWS_PROFILE="work")
    with pytest.raises(StoreError, match="aws configure export-credentials"):
        open_store("s3", "b")


@pytest.mark.parametrize(
    ("scheme", "variable", "value"),
    [
        ("s3", "AWS_ENDPOINT_URL", "127.0.0.1:9000"),
        ("s3", "AWS_ENDPOINT_URL", "http://127.0.0.1:9000\n"),
        ("s3", "AWS_ENDPOINT_URL", "http://key:hidden@127.0.0.1:9000"),
        ("s3", "AWS_SESSION_TOKEN", "hidden\n"),
        ("gs", "GOOGLE_BASE_URL", "127.0.0.1:9000"),
    ],
)
def test_a_malformed_variable_is_named_without_its_value(environment, scheme, variable, value):
    environment(**{variable: value})
    with pytest.raises(StoreError, match=variable) as caught:
        open_store(scheme, "b")
    assert "hidden" not in str(caught.value)


def test_a_role_needs_no_keys(environment):
    environment(AWS_ROLE_ARN="arn:aws:iam::1:role/r", AWS_WEB_IDENTITY_TOKEN_FILE="/token")
    assert open_store("s3", "b").config["bucket"] == "b"


def test_a_failed_search_for_credentials_says_what_to_set():
    error = OSError("Error performing PUT http://host/latest/api/token in 1s - HTTP error")
    assert "Set AWS_ACCESS_KEY_ID" in str(describe_failure("cannot write", "s3", error))


def test_azure_needs_an_account(environment):
    with pytest.raises(StoreError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        open_store("az", "b")


def test_the_azure_cli_s_variables_are_read(environment):
    environment(AZURE_STORAGE_ACCOUNT="team", AZURE_STORAGE_KEY=SECRET)
    link = Bucket("az://b/p").signed_url("a.png", 60)  # an account key signs locally
    assert link.startswith("https://team.blob.core.windows.net/b/p/a.png?")


def test_an_azure_connection_string_is_read(environment):
    text = f"AccountName=team;AccountKey={SECRET};EndpointSuffix=example.test"
    environment(AZURE_STORAGE_CONNECTION_STRING=text)
    config = open_store("az", "b").config
    assert config["account_key"] == SECRET
    assert config["endpoint"] == "https://team.blob.example.test"


def test_a_bad_google_key_is_refused_without_its_text(environment):
    environment(GOOGLE_SERVICE_ACCOUNT_KEY='"hidden"')
    with pytest.raises(StoreError, match="settings for gs:// cannot be used") as caught:
        open_store("gs", "b")
    assert "hidden" not in str(caught.value)
