//! The application that `new` writes, put through what the manual says to do with it.

use std::collections::BTreeSet;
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
        Self(place.join("bank"))
    }

    /// The application that the first release wrote, with today's foldstream.
    pub fn released() -> Self {
        let place = folder("released");
        output(command("cp -R", &place).args([&sample("../tests/deployment/released/."), "."]));
        let app = Self(place);
        app.edit("Cargo.toml", "file:///foldstream", &url());
        // The versions that are already compiled.
        fs::copy(sample("../Cargo.lock"), app.0.join("Cargo.lock")).unwrap();
        app
    }

    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.0.join(file)).unwrap();
        assert!(text.contains(old), "{file} lacks {old}");
        fs::write(self.0.join(file), text.replace(old, new)).unwrap();
    }

    pub fn still_works(&self) {
        self.run("cargo build");
        assert_eq!(self.run("cargo test").matches(" ... ok").count(), 4);
        assert!(self.run("cargo run -- demo").contains("warn-low-balance"));
        self.run("cargo run -- template --force");
        self.run("sam validate --lint");
    }

    /// Cargo compiles a crate again if it, or any that it depends on, gains a feature.
    pub fn takes_common_crates_without_a_new_build_of_the_sdk(&self) {
        let sdk = || {
            let tree = self.run("cargo tree -p bank-function -e normal,build --prefix depth --no-dedupe -f :{p}:{f}");
            let depth = |line: &str| line.split(':').next().unwrap().parse::<usize>().unwrap();
            let mut lines = tree
                .lines()
                .skip_while(|it| !it.contains(":aws-sdk-dynamodb "));
            let top = depth(lines.next().unwrap());
            BTreeSet::from_iter(
                lines
                    .take_while(|it| depth(it) > top)
                    .map(|it| it.split_once(':').unwrap().1.to_owned()),
            )
        };
        let (before, files) = (
            sdk(),
            ["Cargo.toml", "Cargo.lock"].map(|it| self.0.join(it)),
        );
        let saved = files.clone().map(|it| fs::read(it).unwrap());
        self.run("cargo add -p bank lambda_http tokio -F tokio/full");
        self.run("cargo add -p bank reqwest --no-default-features -F json,rustls-no-provider");
        assert!(before.len() > 50);
        assert_eq!(&sdk() - &before, BTreeSet::new());
        files
            .iter()
            .zip(saved)
            .for_each(|(file, text)| fs::write(file, text).unwrap());
    }

    pub fn has_a_sound_template_whatever_it_needs(&self) {
        let fed_from_a_queue = r#"Application::new()
            .subscriber(crate::balances::balances().index("all", Slot::First, |_| None))
            .serve_rows("balances")
            .destination(EFFECTS, Destination::topic("NEWS_TOPIC_ARN"))
            .destination("audit", Destination::bus("AUDIT_BUS_NAME"))"#;
        for (application, part) in [
            (fed_from_a_queue, "AUDIT_BUS_NAME: !Ref AuditBus"),
            ("Application::new()", "IndexName: index1"),
        ] {
            let modules =
                r#"pub mod account; pub mod balances; pub const EFFECTS: &str = "effects";"#;
            let code = format!(
                "use foldstream::prelude::*; {modules} pub fn application() -> Application {{ {application} }}"
            );
            fs::write(self.0.join("src/lib.rs"), code).unwrap();
            assert!(
                !self
                    .command("cargo run -- template --check")
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
            self.run("cargo run -- template --force");
            self.run("sam validate --lint");
            assert!(
                fs::read_to_string(self.0.join("template.yaml"))
                    .unwrap()
                    .contains(part)
            );
        }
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
        let tested = self.command("cargo test").output().unwrap();
        let [out, err] = [tested.stdout, tested.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(
            tested.status.success()
                && out.contains("commands_lead_to_a_row_an_effect_and_a_fee ... ok"),
            "{out}{err}"
        );
        assert!(
            err.contains("Compiling bank-function") && !err.contains("Compiling aws-sdk"),
            "{err}"
        );
        self.run("cargo run -- template --check");
        assert!(self.run("cargo run -- plan --help").contains("  bank plan"));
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
        watch.env("FOLDSTREAM_FUNCTION", "projector");
        let _watch = Group(watch.stdin(Stdio::null()).process_group(0).spawn().unwrap());
        let listens = (0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(200));
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        assert!(listens, "cargo lambda watch did not start");
        let invoke = format!(
            "cargo lambda invoke function {address} --data-file events/projector/sample.json"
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
        self.run("cargo run -- template --check");
    }

    /// The lints were really on all the while. This leaves the application broken.
    pub fn was_linted(&self) {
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
