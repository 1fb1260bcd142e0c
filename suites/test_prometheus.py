"""A real Prometheus scrapes the exporter."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
from rig import GIB, REPOSITORY, until

DEPLOY = REPOSITORY / "deploy"
# What Grafana's dashboard 12239 plots, each filtered by instance and gpu.
DCGM_DASHBOARD = {
    "DCGM_FI_DEV_GPU_TEMP": 34,
    "DCGM_FI_DEV_POWER_USAGE": 448,
    "DCGM_FI_DEV_SM_CLOCK": 1980,
    "DCGM_FI_DEV_GPU_UTIL": 60,
    "DCGM_FI_DEV_FB_USED": 10940,
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": 0.3,
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    try:
        return DIRECT.open(url, timeout=30).read().decode()
    except OSError:
        return ""


def export(user, *options):
    exporter = user.start("gpuyard", "exporter", "--listen", 0, *options, stderr=subprocess.PIPE)
    return re.search(r"http://(\S+)/metrics", exporter.stderr.readline())[1]


@pytest.fixture
def busy(node, user):
    """A node with something of every kind on it, and the addresses of a plain exporter and one with --dcgm."""
    gpus = node.description()["gpus"]
    node.edit(gpus=[gpu | {"loaded_ms": 0} for gpu in gpus])
    addresses = export(user), export(user, "--dcgm")
    user.submit(
        "--mem", "20G", "--name", 'a"b\\\n\x07', "--", "testjob", "--alloc", "10G", "--busy", 60, "--hold", "1h"
    )
    user.outsider(5, "2G")
    user.submit("--gpus", 8, "--", "true")
    until(lambda: all("gpuyard_job_gpu_energy" in fetch(f"http://{it}/metrics") for it in addresses), "the job shows")
    gpus = node.description()["gpus"]
    gpus[7]["xids"] = [31, 48]
    node.edit(gpus=gpus)
    until(lambda: all('xid="48"' in fetch(f"http://{it}/metrics") for it in addresses), "the Xid shows")
    return addresses


@pytest.fixture
def query(user, busy):
    scrape = {"job_name": "gpuyard", "static_configs": [{"targets": [busy[1]]}]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "prometheus/alerts.yml")],
        "scrape_configs": [scrape],
    }
    (user.home / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    user.start(
        "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    )

    def query(expression):
        answer = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return json.loads(answer)["data"]["result"] if answer else []

    until(lambda: query("count_over_time(up[1m]) > 2 and up == 1"), "it has scraped")
    return query


def test_promtool_passes_the_metrics(busy):
    plain, with_dcgm = (fetch(f"http://{address}/metrics") for address in busy)
    check = subprocess.run(["promtool", "check", "metrics"], input=plain, text=True, capture_output=True)
    assert (check.returncode, check.stderr) == (0, "")
    # The names that dashboards expect break its rules, and nothing else may.
    check = subprocess.run(["promtool", "check", "metrics"], input=with_dcgm, text=True, capture_output=True)
    assert all(line.startswith("DCGM_") for line in check.stderr.splitlines())
    series = [line.rsplit(" ", 1)[0] for line in with_dcgm.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))


def test_promtool_tests_every_alert_rule():
    folder = DEPLOY / "prometheus"
    subprocess.run(["promtool", "test", "rules", folder / "alerts_test.yml"], check=True)
    alerts = re.findall(r"- alert: (\w+)", (folder / "alerts.yml").read_text())
    assert alerts == re.findall(r"- alertname: (\w+)", (folder / "alerts_test.yml").read_text())


def test_both_dashboards_and_the_alerts_get_data(user, query):
    dashboard = json.loads((DEPLOY / "grafana/gpuyard.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [
        re.fullmatch(r"label_values\((.*), (\w+)\)", it["query"]) for it in dashboard["templating"]["list"][1:]
    ]
    expressions += [
        f"count by ({found[2]}) ({found[1]}) unless count by ({found[2]}) (vector(1))" for found in variables
    ]
    expressions += re.findall(r"gpuyard_\w+", (DEPLOY / "prometheus/alerts.yml").read_text())
    # A container may have no network or no disk to count, and then has no such series.
    system = user.json("metrics")["system"]
    lacks = [
        name
        for name, field in [("network", "network_bandwidth_mbps"), ("disk", "disk_io_mbps")]
        if system[field] is None
    ]
    expressions = [it for it in expressions if not any(f"gpuyard_host_{name}_bytes" in it for name in lacks)]
    # test_kubernetes.py looks for these.
    expressions = [it for it in expressions if " or 0 " in it or not re.search("_(pod|scheduler|rebalancer)_", it)]
    filled = [re.sub(r"\$\w+", ".*", it.replace("$__rate_interval", "1m")) for it in expressions]
    assert len(filled) > 30
    assert [expression for expression in filled if not query(expression)] == []

    [running] = [panel["targets"][0]["expr"] for panel in dashboard["panels"] if panel["title"] == "Jobs running"]
    assert query(running.replace("$instance", ".*").replace("$user", "nobody"))[0]["value"][1] == "0"

    for name, value in DCGM_DASHBOARD.items():
        assert len(query(f'{name}{{instance=~".+", gpu=~".+"}}')) == 8
        assert float(query(f'{name}{{gpu="0"}}')[0]["value"][1]) == value
    assert query("gpuyard_job_info")[0]["metric"]["name"] == 'a"b\\\n\\u{7}'
    assert float(query("gpuyard_job_gpu_memory_booked_bytes")[0]["value"][1]) == 20 * GIB
    firing = until(lambda: query('ALERTS{alertname="GpuHardwareXid", alertstate="firing"}'), "the alert fires")
    assert [(alert["metric"]["gpu"], alert["metric"]["xid"]) for alert in firing] == [("7", "48")]
