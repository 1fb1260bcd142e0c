"""The NodeFeature object, and labels as a Node's, on a real API server."""

import itertools
import json
import os
import random
import signal
from pathlib import Path

import pytest
from cluster import LABELLER, Cluster
from conftest import require
from gfd import CASES, Case, case_names
from rig import until

GROUP = "nfd.k8s-sigs.io"
RBAC = "rbac.authorization.k8s.io"
PERMISSIONS = [
    {"apiGroups": [GROUP], "resources": ["nodefeatures"], "verbs": ["get", "create", "update"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]},
]
NUMBERS = itertools.count()
READ = ("get", "nodefeatures", 200)


def fields(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require(os.environ.get("KUBERNETES_BIN"), "needs KUBERNETES_BIN, a folder with etcd and kube-apiserver")
    cluster = Cluster(Path(os.environ["KUBERNETES_BIN"]), tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        features = fields(flags=fields(), attributes=fields(), instances=fields())
        spec = fields(features=features, labels={"type": "object", "additionalProperties": {"type": "string"}})
        version = {
            "name": "v1alpha1",
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": fields(spec=spec)},
        }
        definition = {
            "metadata": {"name": f"nodefeatures.{GROUP}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": GROUP,
                "scope": "Namespaced",
                "names": {"kind": "NodeFeature", "plural": "nodefeatures"},
                "versions": [version],
            },
        }
        cluster.ok("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        until(lambda: cluster.request("GET", f"/apis/{GROUP}/v1alpha1/nodefeatures")[0] == 200, "it is defined")
        yield cluster
    finally:
        cluster.clean_up()


class Place:
    """A namespace of its own, in which the labeller has just the permissions that gpu-feature-discovery needs."""

    def __init__(self, cluster, user, permissions=PERMISSIONS):
        self.cluster, self.user, self.name = cluster, user, f"test{next(NUMBERS)}"
        self.path = f"/apis/{GROUP}/v1alpha1/namespaces/{self.name}/nodefeatures/nvidia-features-for-n1"
        self.log = user.home / "log"
        rbac, metadata = f"/apis/{RBAC}/v1/namespaces/{self.name}", {"metadata": {"name": LABELLER}}
        cluster.ok("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        cluster.ok("POST", f"{rbac}/roles", metadata | {"rules": permissions})
        binding = {"subjects": [{"kind": "User", "name": LABELLER}], "roleRef": {"kind": "Role", "name": LABELLER}}
        cluster.ok("POST", f"{rbac}/rolebindings", metadata | binding)
        asked = {"namespace": self.name, "verb": "get", "group": GROUP, "resource": "nodefeatures"}
        review = {"spec": {"user": LABELLER, "resourceAttributes": asked}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: cluster.ok("POST", reviews, review)["status"]["allowed"], "the role applies")
        user.environment |= {"NODE_NAME": "n1", "NAMESPACE": self.name, "KUBECONFIG": str(cluster.kubeconfig())}

    def start(self, *flags):
        with open(self.log, "w") as log:
            return self.user.start("gpuyard", "labels", "--kube-api-qps=50", *flags, stderr=log)

    def stored(self):
        return self.cluster.ok("GET", self.path)

    def gpus(self):
        status, text = self.cluster.request("GET", self.path)
        return status == 200 and json.loads(text)["spec"]["labels"]["nvidia.com/gpu.count"]

    def requests(self):
        return self.cluster.requests_in(self.name)

    def writes(self):
        return [(verb, status) for verb, _, status in self.requests() if verb != "get"]


def test_it_is_created_updated_on_a_change_and_otherwise_left_alone(cluster, node, user):
    place = Place(cluster, user)
    labeller = place.start("--sleep-interval=50ms", "--no-timestamp")
    until(lambda: place.requests().count(READ) >= 5, "it has looked five more times")
    assert place.writes() == [("create", 201)]
    printed = user.ok("labels", "--oneshot", "--no-timestamp", "--use-node-feature-api=false", "--output=")
    assert place.stored()["metadata"]["labels"] == {"nfd.node.kubernetes.io/node-name": "n1"}
    assert place.stored()["spec"] == {
        "features": {"flags": {}, "attributes": {}, "instances": {}},
        "labels": dict(line.split("=") for line in printed.splitlines()),
    }

    cluster.ok("PATCH", place.path, {"metadata": {"annotations": {"note": "kept"}}})
    node.edit(gpus=node.description()["gpus"][:3])
    until(lambda: place.gpus() == "3", "it is updated")
    reads = place.requests().count(READ)
    until(lambda: place.requests().count(READ) >= reads + 5, "it has looked five more times")
    assert [write for write in place.writes() if write[1] != 409] == [("create", 201), ("update", 200)]
    assert place.stored()["metadata"]["annotations"] == {"note": "kept"}

    cluster.ok("PATCH", place.path, {"metadata": {"labels": {"stray": "x"}}, "spec": {"labels": {"stray": ""}}})
    until(
        lambda: "stray" not in json.dumps([place.stored()["spec"], place.stored()["metadata"]["labels"]]),
        "it is mended",
    )
    cluster.ok("DELETE", place.path)
    until(place.gpus, "it is made again")
    labeller.send_signal(signal.SIGTERM)
    assert labeller.wait() == 0 and place.gpus() == "3"


def test_a_conflict_is_retried(cluster, node, user):
    place = Place(cluster, user)
    user.ok("labels", "--oneshot")
    node.edit(gpus=node.description()["gpus"][:2])
    # The rate limit holds its update back, while somebody else writes.
    labeller = place.start("--oneshot", "--kube-api-qps=0.5", "--kube-api-burst=1")
    for number in itertools.count():
        cluster.ok("PATCH", place.path, {"metadata": {"annotations": {"theirs": str(number)}}})
        if ("update", 409) in place.writes() or labeller.poll() is not None:
            break
    assert labeller.wait() == 0 and ("update", 409) in place.writes()
    assert (place.gpus(), place.stored()["metadata"]["annotations"]) == ("2", {"theirs": str(number)})


def test_it_recovers_from_an_outage_whether_it_started_before_or_during_it(cluster, node):
    early, late, stopped = (Place(cluster, node.user()) for _ in range(3))
    labellers = [early.start("--sleep-interval=100ms")]
    until(early.gpus, "it is created")
    cluster.stop()
    try:
        labellers += [late.start("--sleep-interval=infinite"), stopped.start()]
        for place in (early, late, stopped):
            until(lambda place=place: "doesn't answer" in place.log.read_text(), "it has noticed")
        node.edit(gpus=node.description()["gpus"][:5])
        labellers[2].terminate()
        assert labellers.pop().wait() == 0
    finally:
        cluster.start()
    until(lambda: early.gpus() == "5" and late.gpus(), "both have caught up")
    assert [labeller.poll() for labeller in labellers] == [None, None]


def test_in_a_pod_it_uses_the_service_account_and_is_owned_by_the_daemon_set(root, cluster, node):
    secrets = "/var/run/secrets/kubernetes.io/serviceaccount"
    setup = (
        f"mount -t tmpfs none /var/run && mkdir -p {secrets} && cd {secrets} && printf {LABELLER} > token"
        f" && printf other > namespace && cp {cluster.certificate} ca.crt"
    )
    user = node.user(prefix=node.namespace("--mount", setup=setup))
    place = Place(cluster, user)
    user.environment |= {"KUBECONFIG": "", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "gfd-1"}
    user.environment["KUBERNETES_SERVICE_PORT"] = str(cluster.port)

    result = user.run("labels", "--oneshot")
    assert result.returncode == 0 and "has no pod gfd-1" in result.stderr
    assert "ownerReferences" not in place.stored()["metadata"]
    cluster.ok("DELETE", place.path)

    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "gfd", "uid": "1234", "controller": True}
    metadata = {"name": "gfd-1", "ownerReferences": [owner | {"blockOwnerDeletion": True}]}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "gfd", "image": "none"}]}}
    uid = cluster.ok("POST", f"/api/v1/namespaces/{place.name}/pods", pod)["metadata"]["uid"]
    user.ok("labels", "--oneshot")
    owners = [owner, {"apiVersion": "v1", "kind": "Pod", "name": "gfd-1", "uid": uid}]
    assert place.stored()["metadata"]["ownerReferences"] == owners


def test_a_missing_permission_is_an_error_that_names_it(cluster, user):
    Place(cluster, user, [PERMISSIONS[0] | {"verbs": ["get"]}])
    result = user.run("labels")
    assert result.returncode == 1 and "can't create NodeFeature" in result.stderr and "get, create and" in result.stderr


def test_a_server_that_is_not_trusted_is_an_error_and_no_outage(cluster, user):
    Place(cluster, user)
    other = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "ca.crt", "-subj", "/CN=other"]
    assert user.execute("openssl", *other).returncode == 0
    (user.home / "config").write_text(cluster.kubeconfig().read_text().replace("certs/apiserver.crt", "ca.crt"))
    result = user.run("labels", "--kubeconfig=config")
    assert result.returncode == 1 and "its certificate authority" in result.stderr


def accepts(cluster, labels):
    status, text = cluster.request("POST", "/api/v1/nodes?dryRun=All", {"metadata": {"name": "n", "labels": labels}})
    assert status in (201, 422), text
    return status == 201


def test_a_node_can_have_the_labels_of_every_recorded_case(root, cluster, tmp_path):
    require(case_names(), f"needs the recorded cases in {CASES}")
    labelled, theirs_refused = 0, []
    for name in case_names():
        case = Case(CASES / name, tmp_path / name)
        _, labels = case.run("--extra-labels")
        assert accepts(cluster, labels), name
        labelled += "gpuyard.io/gpu.count" in labels
        theirs_refused += [] if accepts(cluster, case.recorded()[0]) else [name]
        case.clean_up()
    assert labelled > 100 and "machine-long" in theirs_refused


def test_a_node_can_have_the_labels_of_any_names(cluster, node, user):
    chance, gpus = random.Random(5), node.description()["gpus"]
    instance = {"index": 0, "uuid": "MIG-1", "gi_id": 1, "ci_id": 0, "attributes": {"memory_mib": 9856, "gi_slices": 1}}
    mig = {"enabled": True, "pending": True, "max_devices": 7, "devices": [instance]}
    shared = [{"name": name, "replicas": 2} for name in ("gpu", "mig-1g.10gb")]
    (user.home / "config").write_text(json.dumps({"sharing": {"timeSlicing": {"resources": shared}}}))

    def text():
        return "".join(chance.choices("aZ09-_. /=\t\né", k=chance.choice([0, 1, 3, 40, 85])))[:80]

    for _ in range(60):
        node.edit(gpus=[gpu | {"name": text(), "mig": chance.choice([None, mig])} for gpu in gpus[:2]])
        (user.home / "machine").write_text(text() * 2)
        flags = ["--oneshot", "--use-node-feature-api=false", "--output=", "--extra-labels", "--config-file=config"]
        strategy = chance.choice(["none", "single", "mixed"])
        printed = user.ok("labels", *flags, "--machine-type-file=machine", "--mig-strategy", strategy)
        assert accepts(cluster, dict(line.split("=") for line in printed.splitlines())), printed
