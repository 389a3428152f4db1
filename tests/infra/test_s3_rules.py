"""The bucket policy and lifecycle rules, checked without a server."""

import ast
import json
from fnmatch import fnmatchcase

import pytest
from botocore.session import Session
from botocore.validate import ParamValidator

from benchmarks.tools import CHECKOUT
from cluster.blobs import blob_key
from cluster.cache import result_key
from cluster.store.marker import MARKER_KEY
from jobs.releases.layout import deletion_key, draft_key, latest_key, manifest_key, release_folder, status_key
from jobs.tracking.records import job_key

POLICY = (CHECKOUT / "infra/s3/bucket-policy.json").read_text()
LIFECYCLE = (CHECKOUT / "infra/s3/lifecycle.json").read_text()
BUCKET = "arn:aws:s3:::example-bucket"
ACTION_OF = {
    "abort_multipart_upload": "s3:AbortMultipartUpload",
    "complete_multipart_upload": "s3:PutObject",
    "create_multipart_upload": "s3:PutObject",
    "delete_object": "s3:DeleteObject",
    "get_object": "s3:GetObject",
    "head_object": "s3:GetObject",
    "list_multipart_uploads": "s3:ListBucketMultipartUploads",
    "list_objects_v2": "s3:ListBucket",
    "put_object": "s3:PutObject",
    "upload_part": "s3:PutObject",
}
KEYS = {
    "blob": blob_key("a" * 64),
    "corpus": "corpora/model/text.json",
    "deletion": deletion_key(release_folder("model", "1234")),
    "draft": draft_key(release_folder("model", "1234")),
    "job": job_key("1234", "lease.json"),
    "latest": latest_key("model"),
    "manifest": manifest_key("model", "1234"),
    "marker": MARKER_KEY,
    "probe": "doctor/1234",
    "result": result_key("b" * 64),
    "status": status_key(release_folder("model", "1234")),
}


def grants(policy=POLICY):
    return [statement for statement in json.loads(policy)["Statement"] if statement["Effect"] == "Allow"]


def allows(role, action, resource):
    return any(
        f"arn:aws:iam::111122223333:role/quantfleet-{role}" in grant["Principal"]["AWS"]
        and action in grant["Action"]
        and any(fnmatchcase(resource, pattern) for pattern in grant["Resource"])
        and "Condition" not in grant
        for grant in grants()
    )


def needless_or_missing_actions(policy):
    operations = {
        node.args[0].value
        for node in ast.walk(ast.parse((CHECKOUT / "cluster/store/s3.py").read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("_call", "_list")
    }
    granted = {action for grant in grants(policy) for action in grant["Action"]}
    return granted ^ {ACTION_OF[operation] for operation in operations}


def test_the_policy_grants_what_the_store_calls_and_no_more():
    assert needless_or_missing_actions(POLICY) == set()
    typo = POLICY.replace("s3:GetObject", "s3:GetObjects")
    assert needless_or_missing_actions(typo) == {"s3:GetObject", "s3:GetObjects"}


@pytest.mark.parametrize(
    ("role", "action", "expected"),
    [
        ("jobs", "s3:GetObject", set(KEYS)),
        ("jobs", "s3:PutObject", set(KEYS)),
        ("jobs", "s3:AbortMultipartUpload", set(KEYS)),
        ("jobs", "s3:DeleteObject", {"blob", "probe"}),
        ("gc", "s3:GetObject", set(KEYS)),
        ("gc", "s3:PutObject", {"deletion"}),
        ("gc", "s3:AbortMultipartUpload", set(KEYS)),
        (
            "gc",
            "s3:DeleteObject",
            {"blob", "deletion", "draft", "job", "latest", "manifest", "result", "status"},
        ),
    ],
)
def test_each_role_reaches_only_its_keys(role, action, expected):
    assert {name for name, key in KEYS.items() if allows(role, action, f"{BUCKET}/store/{key}")} == expected
    assert not any(allows(role, action, f"{BUCKET}/elsewhere/{key}") for key in KEYS.values())


def test_both_roles_list_without_conditions_so_that_a_missing_key_is_404():
    assert allows("jobs", "s3:ListBucket", BUCKET) and allows("gc", "s3:ListBucket", BUCKET)


def test_only_gc_lists_uploads():
    assert [role for role in ("jobs", "gc") if allows(role, "s3:ListBucketMultipartUploads", BUCKET)] == [
        "gc"
    ]


def test_lifecycle_rules_fit_the_s3_api():
    shape = Session().get_service_model("s3").operation_model("PutBucketLifecycleConfiguration").input_shape

    def report(text):
        request = {"Bucket": "example-bucket", "LifecycleConfiguration": json.loads(text)}
        return ParamValidator().validate(request, shape).generate_report()

    assert report(LIFECYCLE) == ""
    assert "DaysAfterStart" in report(LIFECYCLE.replace("DaysAfterInitiation", "DaysAfterStart"))


def test_lifecycle_rules_abort_uploads_and_expire_only_probes():
    rules = json.loads(LIFECYCLE)["Rules"]

    def covered(effect):
        prefixes = tuple(r["Filter"]["Prefix"] for r in rules if effect in r and r["Status"] == "Enabled")
        return {name for name, key in KEYS.items() if f"store/{key}".startswith(prefixes)}

    assert covered("AbortIncompleteMultipartUpload") == set(KEYS)
    assert covered("Expiration") == {"probe"}
