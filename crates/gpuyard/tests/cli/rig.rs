//! A private daemon on a stand-in node, in a folder that is cleaned up.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const GPUYARD: &str = env!("CARGO_BIN_EXE_gpuyard");
pub const GIB: u64 = 1 << 30;
const INSIDE: &str = "GPUYARD_TEST_INSIDE";

pub fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// The folder with `gpuyard`, `standin` and `testjob`. Cargo builds only this package's programs for its tests.
fn programs() -> &'static Path {
    static BUILT: OnceLock<&Path> = OnceLock::new();
    BUILT.get_or_init(|| {
        let folder = Path::new(GPUYARD).parent().unwrap();
        let profile = folder.file_name().filter(|name| *name != "debug").unwrap_or("dev".as_ref());
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--package", "gpuyard-standin", "--profile"]).arg(profile);
        assert!(cargo.arg("--target-dir").arg(folder.parent().unwrap()).status().unwrap().success());
        folder
    })
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: impl ToString, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", "kill -s $0 -- $1", name, &pid.to_string()])
            .status()
            .unwrap()
            .success()
    );
}

/// A process of the test's own, killed when it is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn is_asleep(&self) -> bool {
        std::fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap().contains(") S ")
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        until("it exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Rig {
    folder: tempfile::TempDir,
    node: PathBuf,
    claims: PathBuf,
    /// Added to every command's environment.
    pub variables: Vec<(&'static str, String)>,
}

impl Rig {
    pub fn without_gpus() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (node, claims) = (folder.path().join("node"), folder.path().join("claims"));
        let rig = Self { folder, node, claims, variables: Vec::new() };
        rig.install(&["--gpus", "0"]);
        rig.configure("");
        rig
    }

    /// GPUs of 80G.
    pub fn new(gpus: u32) -> Self {
        let rig = Self::without_gpus();
        rig.install(&["--gpus", &gpus.to_string()]);
        rig
    }

    /// Another home on the same machine.
    pub fn colleague(&self) -> Self {
        let (node, claims) = (self.node.clone(), self.claims.clone());
        let rig = Self { folder: tempfile::tempdir().unwrap(), node, claims, variables: Vec::new() };
        rig.configure("");
        rig
    }

    pub fn install(&self, arguments: &[&str]) {
        assert!(
            Command::new(programs().join("standin"))
                .arg(&self.node)
                .args(arguments)
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, contents: &str) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// The numbers that a job writes to a file, once there are `count` of them.
    pub fn pids(&self, name: &str, count: usize) -> Vec<u32> {
        until("the job has written its pids", || self.read(name).matches('\n').count() == count);
        self.read(name).lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// `settings` may begin with keys of `[gpus]`.
    pub fn configure(&self, settings: &str) {
        fs::create_dir_all(self.path("home")).unwrap();
        self.write("draft", &format!("[gpus]\nclaims_dir = {:?}\n{settings}", self.claims));
        fs::rename(self.path("draft"), self.path("home/config.toml")).unwrap();
    }

    pub fn node(&self) -> Value {
        serde_json::from_slice(&fs::read(self.node.join("node.json")).unwrap()).unwrap()
    }

    pub fn edit_node(&self, edit: impl FnOnce(&mut Value)) {
        let mut node = self.node();
        edit(&mut node);
        fs::write(self.node.join("draft"), node.to_string()).unwrap();
        fs::rename(self.node.join("draft"), self.node.join("node.json")).unwrap();
    }

    /// Gives a GPU new MIG instances of these sizes in GiB, and returns what `testjob` prints on each.
    pub fn partition(&self, gpu: usize, sizes: &[u64]) -> Vec<String> {
        let (mut devices, mut lines) = (Vec::new(), Vec::new());
        for (slot, gib) in sizes.iter().enumerate() {
            let uuid = format!("{:08x}-0000-0000-0000-{slot:012x}", fastrand::u32(..));
            let attributes = json!({"memory_mib": gib << 10, "gi_slices": gib / 10});
            devices.push(json!({"index": slot, "uuid": format!("MIG-{uuid}"), "gi_id": slot, "ci_id": 0, "attributes": attributes}));
            lines.push(format!("on {uuid}\n"));
        }
        let mig = json!({"enabled": true, "pending": true, "max_devices": 7, "devices": devices});
        self.edit_node(|node| node["gpus"][gpu]["mig"] = mig);
        lines
    }

    /// Runs the calling test again, in a process that loads this node's driver. There, [`is_inside`] holds.
    pub fn run_inside(&self) {
        let mut again = self.program(std::env::current_exe().unwrap().to_str().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]).env(INSIDE, "1");
        assert_has(succeed(&mut again), "1 passed");
    }

    /// What `testjob` prints when it runs on this GPU.
    pub fn on(&self, gpu: usize) -> String {
        format!("on {}\n", &self.node()["gpus"][gpu]["uuid"].as_str().unwrap()[4..])
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        let path = format!("{}:{}", programs().display(), std::env::var("PATH").unwrap());
        command
            .env_clear()
            .env("PATH", path)
            .env("GPUYARD_HOME", self.path("home"))
            .env("LD_LIBRARY_PATH", &self.node);
        command.envs(self.variables.clone()).current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    /// `gpuyard` with these words, which are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.program(GPUYARD);
        command.args(words.split_whitespace());
        command
    }

    pub fn output(&self, words: &str) -> Output {
        self.command(words).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> String {
        succeed(&mut self.command(words))
    }

    /// Returns what it said.
    #[track_caller]
    pub fn fails(&self, words: &str, code: i32) -> String {
        let output = self.output(words);
        assert_eq!(output.status.code(), Some(code), "{words}: {output:?}");
        text(&output.stderr)
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json"))).unwrap()
    }

    #[track_caller]
    pub fn submit(&self, words: &str) -> u64 {
        self.ok(&format!("submit {words}")).trim().parse().unwrap()
    }

    #[track_caller]
    pub fn submit_script(&self, options: &str, script: impl AsRef<OsStr>) -> u64 {
        succeed(self.command(&format!("submit {options} -- sh -c")).arg(script)).trim().parse().unwrap()
    }

    #[track_caller]
    pub fn submit_bash(&self, options: &str, script: &str) -> u64 {
        succeed(self.command(&format!("submit {options} -- bash -c")).arg(script)).trim().parse().unwrap()
    }

    /// Returns the job as it ended.
    pub fn ends(&self, id: u64) -> Value {
        self.output(&format!("wait {id}"));
        self.job(id)
    }

    /// A job that books, allocates nothing, and runs until it is cancelled.
    pub fn hold(&self, options: &str) -> u64 {
        self.submit(&format!("{options} -- sleep 600"))
    }

    /// A process that gpuyard knows nothing of. Returns once it has allocated.
    pub fn outsider(&self, gpu: u32, options: &str) -> Process {
        let mut command = self.program("testjob");
        command
            .env("CUDA_VISIBLE_DEVICES", gpu.to_string())
            .args(options.split_whitespace())
            .args(["--hold", "600s"]);
        let mut process = Process::start(command.stdout(Stdio::piped()));
        std::io::Read::read_exact(process.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        process
    }

    pub fn job(&self, id: u64) -> Value {
        self.json(&format!("show {id}"))
    }

    pub fn log(&self, id: u64) -> String {
        self.ok(&format!("logs {id}"))
    }

    #[track_caller]
    pub fn reaches(&self, id: u64, state: &str) -> Value {
        until(&format!("job {id} is {state}"), || {
            text(&self.output(&format!("show {id} --json")).stdout)
                .contains(&format!("\"state\": \"{state}\""))
        });
        self.job(id)
    }

    /// Waits until the job is queued for a reason that includes `part`.
    #[track_caller]
    pub fn waits_for(&self, id: u64, part: &str) {
        until(&format!("job {id} waits for {part:?}"), || {
            let job = self.job(id);
            assert_eq!(job["state"], "queued", "{job:#}");
            job["reason"].as_str().unwrap().contains(part)
        });
    }

    pub fn daemon_pid(&self) -> u32 {
        self.json("daemon status")["pid"].as_u64().unwrap() as u32
    }

    pub fn state_dir(&self) -> PathBuf {
        self.json("daemon status")["state_dir"].as_str().unwrap().into()
    }

    pub fn kill_daemon(&self) {
        let pid = self.daemon_pid();
        signal(pid, "KILL");
        until("the daemon is gone", || !is_alive(pid));
    }

    pub fn stop_everything(&self) {
        let jobs: Vec<Value> = serde_json::from_slice(&self.output("ps --json").stdout).unwrap_or_default();
        self.output(&jobs.iter().fold("cancel".to_owned(), |words, job| format!("{words} {}", job["id"])));
        self.output("daemon stop");
    }
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    text(&output.stdout)
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop_everything();
    }
}
