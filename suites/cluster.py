"""A real Kubernetes API server on loopback, with an administrator and a user who has no rights yet."""

import functools
import json
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

from rig import until

LABELLER = "labeller"
SCHEDULER = "system:serviceaccount:gpuyard:gpuyard-scheduler"
SERVICE_ADDRESS = "10.96.0.1"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Cluster:
    def __init__(self, programs, folder, for_pods=False, gates=()):
        """With `for_pods` it has the address at which pods look for it, so it needs a network of its own."""
        self.programs, self.folder = programs, folder
        self.store_port, peer_port, self.port = free_ports(3)
        self.for_pods = for_pods
        self.address, self.port = (SERVICE_ADDRESS, 443) if for_pods else ("127.0.0.1", self.port)
        self.url, self.certificate = f"https://{self.address}:{self.port}", folder / "certs/apiserver.crt"
        self.server = None
        self.gates = [f"--feature-gates={','.join(f'{gate}=true' for gate in gates)}"] if gates else []
        subprocess.run(["openssl", "genrsa", "-out", folder / "sa.key", "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"admin,admin,1,system:masters\n{LABELLER},{LABELLER},2\n")
        rules = [{"level": "Metadata", "users": [LABELLER], "omitStages": ["RequestReceived"]}]
        rules.append(rules[0] | {"users": [SCHEDULER], "verbs": ["list"]})
        (folder / "audit.json").write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
        )
        store = f"http://127.0.0.1:{self.store_port}"
        self.store = self.spawn(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
            "--unsafe-no-fsync",
        )

    def spawn(self, program, *arguments):
        with open(self.folder / f"{program}.log", "a") as log:
            return subprocess.Popen([self.programs / program, *arguments], cwd=self.folder, env={}, stderr=log)

    def start(self):
        self.server = self.spawn(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self.store_port}",
            f"--secure-port={self.port}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=sa.key",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--disable-admission-plugins=TaintNodesByCondition{'' if self.for_pods else ',ServiceAccount'}",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--audit-policy-file=audit.json",
            "--audit-log-path=audit.log",
            *self.gates,
            *(["--runtime-config=resource.k8s.io/v1alpha3=true"] if self.gates else []),
        )

        def is_ready():
            assert self.server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-3000:]
            try:
                return self.request("GET", "/readyz")[0] == 200
            except OSError:
                return False

        until(is_ready, "the API server is ready")

    def stop(self):
        if self.server:
            self.server.kill()
            self.server.wait()

    def clean_up(self):
        self.stop()
        self.store.kill()
        self.store.wait()

    @functools.cached_property
    def opener(self):
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        return urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)

    def request(self, method, path, body=None):
        """As the administrator. Gives the status and the text."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": "Bearer admin", "Content-Type": kind})
        request.method = method
        try:
            with self.opener.open(request, timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def ok(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def kubeconfig(self, name=LABELLER, token=LABELLER):
        config = {
            "clusters": [
                {"name": "test", "cluster": {"server": self.url, "certificate-authority": "certs/apiserver.crt"}}
            ],
            "users": [{"name": LABELLER, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": LABELLER}}],
            "current-context": "test",
        }
        (self.folder / f"{name}.kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        return self.folder / f"{name}.kubeconfig"

    def audit_of(self, user):
        finished = (self.folder / "audit.log").read_text().rpartition("\n")[0]
        return [event for event in map(json.loads, finished.splitlines()) if event["user"]["username"] == user]

    def requests_in(self, namespace):
        """The verb, resource and status of each that the labeller has made."""
        events = [event for event in self.audit_of(LABELLER) if f"/{namespace}/" in event["requestURI"]]
        return [(event["verb"], event["objectRef"]["resource"], event["responseStatus"]["code"]) for event in events]
