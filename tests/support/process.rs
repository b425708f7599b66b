//! A child process that cannot outlive the test.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::{PATIENCE, is_listening, repo_path, wait_until};

pub struct Process {
    child: Mutex<Child>,
    command: Option<Command>,
    log: NamedTempFile,
    handed_over: AtomicBool,
}

impl Process {
    /// Starts `command`, with its output going to [`Process::log`].
    pub fn spawn(mut command: Command) -> Process {
        let log = NamedTempFile::new().unwrap();
        let output = fs::File::options().append(true).open(&log).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output);
        #[cfg(target_os = "linux")]
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        let (command, child) = spawn_from_lasting_thread(command);
        Process {
            child: Mutex::new(child),
            command: Some(command),
            log,
            handed_over: AtomicBool::new(false),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// Standard output and standard error so far, of every run.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    /// Empties the log for the next test.
    pub(super) fn hand_over(&self) {
        self.log.as_file().set_len(0).unwrap();
        self.handed_over.store(true, Ordering::Relaxed);
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    /// Waits for `port` to open. If the process exits first, the error is its log.
    pub async fn wait_for_port(&self, port: u16) -> Result<(), String> {
        let settled = || self.exit_status().is_some() || is_listening(port);
        wait_until(&format!("port {port} to open"), settled).await;
        self.exit_status().map_or(Ok(()), |_| Err(self.log()))
    }

    /// `kill -9`, and waits until it is gone.
    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Kills the process if it still runs, and starts the same command again.
    pub fn respawn(&mut self) {
        self.kill();
        let (command, child) = spawn_from_lasting_thread(self.command.take().unwrap());
        self.command = Some(command);
        self.child = Mutex::new(child);
    }

    /// Returns once every thread has stopped. On a busy machine, some run on well after the signal.
    pub fn pause(&self) {
        self.signal(libc::SIGSTOP);
        let deadline = Instant::now() + PATIENCE;
        let is_running = |thread: fs::DirEntry| {
            let status = fs::read_to_string(thread.path().join("status"));
            status.is_ok_and(|status| !status.contains("State:\tT"))
        };
        let threads = format!("/proc/{}/task", self.pid());
        while fs::read_dir(&threads).unwrap().flatten().any(is_running) {
            assert!(Instant::now() < deadline, "it did not stop");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    pub fn signal(&self, signal: i32) {
        // The id of a process that has been waited for may be another's by now.
        assert_eq!(
            self.exit_status(),
            None,
            "the process has exited:\n{}",
            self.log()
        );
        // SAFETY: kill touches no memory.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Resident memory in bytes. Linux only.
    pub fn rss(&self) -> u64 {
        self.memory("VmRSS:")
    }

    /// The most that [`Process::rss`] has ever been.
    pub fn peak_rss(&self) -> u64 {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> u64 {
        let is_reused = self.handed_over.load(Ordering::Relaxed);
        assert!(!is_reused, "to measure memory, use `Config::own_process`");
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }

    pub(super) fn print_log_tail(&self) {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let program = self
            .command
            .as_ref()
            .map(Command::get_program)
            .unwrap_or_default();
        eprintln!(
            "--- {}\n{}",
            program.display(),
            lines[lines.len().saturating_sub(30)..].join("\n")
        );
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            self.print_log_tail();
        }
    }
}

/// The death signal is sent when the *thread* that forked ends, so one thread forks for all.
fn spawn_from_lasting_thread(command: Command) -> (Command, Child) {
    type Job = (Command, mpsc::Sender<(Command, io::Result<Child>)>);
    static JOBS: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            for (mut command, done) in jobs {
                let child = command.spawn();
                done.send((command, child)).unwrap();
            }
        });
        sender
    });
    let (done, result) = mpsc::channel();
    JOBS.send((command, done)).unwrap();
    let (command, child) = result.recv().unwrap();
    let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    (command, child)
}

/// Runs a program that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}:\n{out}{err}");
    output.stdout
}

/// The path that one of the scripts that find servers prints.
pub fn locate(script: &str, args: &[&str]) -> PathBuf {
    let path = succeed(Command::new(repo_path(script)).args(args));
    String::from_utf8(path).unwrap().trim().into()
}
