use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::json;

use crate::rig::{Process, Rig, assert_has, signal, succeed, until};

struct Exporter {
    address: String,
    _process: Option<Process>,
}

fn address_in(line: &str) -> String {
    line.rsplit_once("http://").unwrap().1.split_once('/').unwrap().0.to_owned()
}

impl Exporter {
    fn start(rig: &Rig, options: &str) -> Self {
        let mut process =
            Process::start(rig.command(&format!("exporter --listen 0 {options}")).stderr(Stdio::piped()));
        let line = BufReader::new(process.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { address: address_in(&line), _process: Some(process) }
    }

    fn send(&self, request: &[u8]) -> String {
        let (mut stream, mut response) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.write_all(request).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    fn get(&self, path: &str) -> String {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
    }

    /// The values of the series that start so.
    fn values(&self, start: &str) -> Vec<f64> {
        let page = self.get("/metrics");
        page.lines()
            .filter(|line| line.starts_with(start))
            .map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap())
            .collect()
    }

    #[track_caller]
    fn comes_to(&self, start: &str, values: &[f64]) {
        until(&format!("{start} is {values:?}"), || self.values(start) == values);
    }
}

#[test]
fn a_jobs_series_are_text_have_no_command_line_and_end_with_it() {
    let rig = Rig::new(2);
    let exporter = Exporter::start(&rig, "");
    assert!(exporter.address.starts_with("127.0.0.1:"));
    let mut submit = rig.command("submit --mem 5G --name");
    succeed(submit.arg("a\"} 1\n\x1b[2J\\").args([
        "--",
        "sh",
        "-c",
        "testjob --alloc 324M --busy 40 --hold 600s # hunter2",
    ]));
    exporter.comes_to("gpuyard_job_gpu_memory_used_bytes{job_id=\"1\"", &[1024.0 * 1024.0 * 1024.0]);
    exporter.comes_to("gpuyard_job_gpu_utilization_ratio", &[0.4]);
    let page = exporter.get("/metrics");
    assert_has(&page, r#"name="a\"} 1\n\\u{1b}[2J\\""#);
    assert!(!page.contains("hunter2") && !page.contains("DCGM"));
    rig.ok("cancel 1");
    exporter.comes_to("gpuyard_job_", &[]);
}

#[test]
fn a_hung_or_lost_gpu_and_a_stopped_daemon_leave_the_rest_going() {
    let rig = Rig::new(3);
    rig.reaches(rig.hold(""), "running");
    let exporter = Exporter::start(&rig, "--dcgm");
    exporter.comes_to("gpuyard_queue_running_jobs", &[1.0]);
    let daemon = rig.daemon_pid();
    signal(daemon, "STOP");
    rig.edit_node(|node| {
        node["gpus"][0]["errors"] = json!({"all": "HANG"});
        node["gpus"][1]["errors"] = json!({"all": "GPU_IS_LOST"});
        node["gpus"][2]["celsius"] = 77.into();
    });
    exporter.comes_to("gpuyard_gpu_stale{", &[1.0, 1.0, 0.0]);
    exporter.comes_to("gpuyard_gpu_temperature_celsius", &[77.0]);
    exporter.comes_to("DCGM_FI_DEV_GPU_TEMP", &[77.0]);
    until("it is healthy itself", || exporter.get("/health").starts_with("HTTP/1.1 200"));
    signal(daemon, "CONT");
}

#[test]
fn pitfall_a_container_loses_its_gpus() {
    let rig = Rig::new(2);
    let exporter = Exporter::start(&rig, "");
    exporter.comes_to("gpuyard_gpu_healthy", &[1.0, 1.0]);
    rig.edit_node(|node| node["errors"] = json!({"init": "UNKNOWN", "handle": "UNKNOWN"}));
    until("the probe fails", || {
        let response = exporter.get("/health");
        response.starts_with("HTTP/1.1 503") && response.contains("access to the GPUs is lost")
    });
    assert_eq!(
        (exporter.values("gpuyard_driver_up"), exporter.values("gpuyard_gpu_info")),
        (vec![0.0], vec![1.0, 1.0])
    );
    rig.edit_node(|node| node["errors"] = json!({}));
    exporter.comes_to("gpuyard_gpu_healthy", &[1.0, 1.0]);
}

#[test]
fn pitfall_mig_has_no_utilisation_and_xids_are_counted() {
    let rig = Rig::new(2);
    rig.edit_node(|node| {
        let instance = json!({"index": 0, "uuid": "MIG-0a", "gi_id": 5, "ci_id": 0, "attributes": {"memory_mib": 9856, "gi_slices": 1}});
        node["gpus"][1]["mig"] = json!({"enabled": true, "pending": true, "max_devices": 7, "devices": [instance]});
    });
    let exporter = Exporter::start(&rig, "--dcgm --dcgm-host-label hostname");
    exporter.comes_to("gpuyard_gpu_memory_total_bytes{gpu=\"1\",mig_slot=\"0\"", &[9856.0 * 1024.0 * 1024.0]);
    for name in ["gpuyard_gpu_utilization_ratio", "gpuyard_gpu_held_idle", "DCGM_FI_DEV_GPU_UTIL"] {
        assert_eq!(exporter.values(&format!("{name}{{gpu=\"1\"")), [0.0; 0], "{name}");
    }
    let page = exporter.get("/metrics");
    for part in [",hostname=\"", r#"GPU_I_PROFILE="1g.10gb",GPU_I_ID="5"} 9856"#].iter() {
        assert_has(&page, part);
    }
    rig.edit_node(|node| node["gpus"][0]["xids"] = json!([31, 31, 13]));
    exporter.comes_to("gpuyard_gpu_xid_errors_total", &[1.0, 2.0]);
}

#[test]
fn slow_oversized_and_malformed_requests_are_cut_off() {
    let rig = Rig::without_gpus();
    let exporter = Exporter::start(&rig, "");
    let stall = |_| {
        let mut stream = TcpStream::connect(&exporter.address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nX-Slow: ").unwrap();
        stream
    };
    let mut slow: Vec<_> = (0..100).map(stall).collect();
    let huge = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(20_000));
    let requests = [
        huge.as_str(),
        "\x16\x03\x01",
        "POST /metrics HTTP/1.1\r\n\r\n",
        "GET /x HTTP/1.1\r\n\r\n",
        "GET /metrics?a=1 HTTP/1.0\r\n\r\n",
    ];
    assert_eq!(
        requests.map(|request| exporter.send(request.as_bytes())[9..12].to_owned()),
        ["431", "400", "405", "404", "200"]
    );
    assert!(exporter.send(b"HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
    until("one that trickles is dropped", || slow[99].write_all(b"a").is_err());
    assert_has(rig.fails(&format!("exporter --listen {}", exporter.address), 1), "can't listen on");
    assert_has(rig.fails("exporter --listen nowhere", 2), "127.0.0.1:9400");
}

#[test]
fn the_daemon_serves_while_its_config_says_so() {
    let rig = Rig::new(1);
    rig.configure("[exporter]\nlisten = \"127.0.0.1:0\"\ndcgm = true");
    rig.hold("");
    rig.hold("");
    let log = || std::fs::read_to_string(rig.state_dir().join("daemon.log")).unwrap();
    until("it serves", || log().contains("http://"));
    let exporter = Exporter { address: address_in(&log()), _process: None };
    exporter.comes_to("gpuyard_queue_waiting_jobs", &[1.0]);
    exporter.comes_to("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", &[0.0]);
    rig.configure("");
    until("it stops", || TcpStream::connect(&exporter.address).is_err());
}
