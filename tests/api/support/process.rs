//! One running quantd, which is killed when it is dropped.

use std::fs;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Process {
    child: Child,
    log: NamedTempFile,
    pub url: String,
}

#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut process = Self { child, log, url: String::new() };
        process.url = eventually("quantd to listen", || {
            assert!(process.child.try_wait().unwrap().is_none(), "quantd stopped");
            Some(process.log().split_once("listening on ")?.1.split_once(';')?.0.to_owned())
        });
        process
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn children(&self) -> usize {
        let parent = format!("\nPPid:\t{}\n", self.child.id());
        let status = |process: fs::DirEntry| fs::read_to_string(process.path().join("status")).ok();
        let statuses = fs::read_dir("/proc").unwrap().flatten().filter_map(status);
        statuses.filter(|status| status.contains(&parent)).count()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
