//! The application that `new` writes, put through what the manual says to do with it.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::{command, folder, output, url};
use crate::dev::Dev;
use crate::sample;

pub struct App(PathBuf);

impl App {
    pub fn new(foldstream: &Path) -> Self {
        let place = folder("application");
        let new = |more: &[&str]| {
            let mut new = Command::new(foldstream);
            new.args(["new", "bank"]).args(more).current_dir(&place);
            new
        };
        let unsaid = new(&[]).output().unwrap();
        assert!(
            String::from_utf8_lossy(&unsaid.stderr).contains("--git URL"),
            "{unsaid:?}"
        );
        output(&mut new(&["--git", &url()]));
        // The versions that are already compiled.
        fs::copy(sample("../Cargo.lock"), place.join("bank/Cargo.lock")).unwrap();
        Self(place.join("bank"))
    }

    /// Clippy compiles the application's own crates. `cargo clippy` would check the SDK anew.
    fn command(&self, line: &str) -> Command {
        let mut command = command(line, &self.0);
        command
            .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver")
            .env("CLIPPY_ARGS", "-Dwarnings");
        command
    }

    #[track_caller]
    fn run(&self, line: &str) -> String {
        output(&mut self.command(line))
    }

    pub fn passes_its_tests_and_lints(&self) {
        self.run("cargo fmt --check");
        self.run("cargo build");
        assert!(
            self.run("cargo test")
                .contains("commands_lead_to_a_row_an_effect_and_a_fee ... ok")
        );
        self.run("sam validate --lint");
        for (function, shown) in [
            ("projector", "warn-low-balance"),
            ("publisher", "5 on the topic"),
        ] {
            let invoked = self.run(&format!(
                "cargo run -- invoke {function} events/{function}/sample.json"
            ));
            assert!(invoked.contains(shown), "{invoked}");
        }
    }

    pub fn serves_cargo_lambda(&self) {
        let mut dev = Command::new(super::target().join("debug/bank"));
        dev.args(["dev", "--json", "--port", "0", "--without", "projector"])
            .envs(crate::ISOLATION);
        let mut dev = Dev::of(dev.stdout(Stdio::piped()).spawn().unwrap());
        let against_dev = |line: &str| {
            let mut command = self.command(line);
            command.envs(&dev.variables);
            command
        };
        output(&mut against_dev("cargo run -- append events/sample.jsonl"));

        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let address = format!("--invoke-address 127.0.0.1 --invoke-port {port}");
        let mut watch = against_dev(&format!("cargo lambda watch {address} --timeout 900"));
        let _watch = Group(watch.stdin(Stdio::null()).process_group(0).spawn().unwrap());
        let listens = (0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(200));
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        assert!(listens, "cargo lambda watch did not start");
        let invoke = format!(
            "cargo lambda invoke projector {address} --data-file events/projector/sample.json"
        );
        assert_eq!(
            output(&mut against_dev(&invoke)).trim(),
            r#"{"batchItemFailures":[]}"#
        );
        assert_eq!(dev.wait_for("effect", 1)[0]["body"]["account"], "account-1");
    }

    /// Each Rust block starts with its file's name, and each text block is a part of the demo.
    pub fn follows_the_tutorial(&self) {
        let tutorial = fs::read_to_string(sample("../docs/tutorial.md")).unwrap();
        let blocks = |kind: &'static str| {
            tutorial
                .split("```")
                .filter_map(move |part| part.strip_prefix(kind))
        };
        for block in blocks("rust\n") {
            let (path, code) = block.strip_prefix("// ").unwrap().split_once('\n').unwrap();
            fs::write(self.0.join(path), code).unwrap();
        }
        self.run("cargo fmt --check");
        assert!(
            self.run("cargo test")
                .contains("the_order_of_deliveries_does_not_matter ... ok")
        );
        let demo = self.run("cargo run -- demo");
        assert!(
            blocks("text\n").count() > 0 && blocks("text\n").all(|block| demo.contains(block)),
            "{demo}"
        );

        // The lints above were really on.
        fs::write(
            self.0.join("src/lib.rs"),
            "pub fn one() -> u8 { return 1; }",
        )
        .unwrap();
        let linted = self.command("cargo build").output().unwrap();
        assert!(
            !linted.status.success()
                && String::from_utf8_lossy(&linted.stderr).contains("needless_return")
        );
    }
}

/// A process group of our own, which is asked to end when this is dropped.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        let kill = format!("kill -TERM -{}", self.0.id());
        let _ = Command::new("sh").args(["-c", &kill]).status();
        let _ = self.0.wait();
    }
}
