//! What a new user does, outside the checkout: installs the binary, and makes an application.
//!
//! All builds here select the same third-party crates, features and profile, and use the
//! workspace's target folder, so together they compile the AWS SDK once. They take turns.
#![cfg(unix)]

mod application;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use serde_json::Value;

use crate::{ISOLATION, sample};

/// The workspace's profile, which a package does not carry.
const PROFILE: [&str; 2] = [
    "--config=profile.dev.debug=false",
    "--config=profile.dev.package.libsqlite3-sys.opt-level=1",
];

static TURN: Mutex<()> = Mutex::new(());

/// An empty folder. Its path is the same in each run, or builds would pile up in the target folder.
fn folder(name: &str) -> PathBuf {
    let top = std::env::var_os("FOLDSTREAM_TEST_INSTALL_FOLDER");
    let path = PathBuf::from(top.expect("run scripts/test install")).join(name);
    let _ = fs::remove_dir_all(&path);
    fs::create_dir_all(&path).unwrap();
    path
}

fn target() -> PathBuf {
    let own = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let named = std::env::var_os("CARGO_TARGET_DIR").map(PathBuf::from);
    named
        .filter(|path| path.is_absolute())
        .unwrap_or(own.into())
}

/// A command from words without spaces.
fn command(line: &str, within: impl AsRef<Path>) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(within).envs(ISOLATION);
    // Cargo set these for this test. Some build scripts watch them, and would run again.
    for (name, _) in std::env::vars() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|start| name.starts_with(start))
        {
            command.env_remove(name);
        }
    }
    command.env("CARGO_TARGET_DIR", target());
    command
}

/// The output of a command that must succeed.
#[track_caller]
fn output(command: &mut Command) -> String {
    let ran = command
        .output()
        .unwrap_or_else(|why| panic!("{command:?}: {why}"));
    let [out, err] = [&ran.stdout, &ran.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(ran.status.success(), "{command:?}\n{out}\n{err}");
    out.into()
}

/// A git repository with one commit: the checkout as it is now, committed or not.
fn repository() -> &'static Path {
    static MADE: OnceLock<PathBuf> = OnceLock::new();
    MADE.get_or_init(|| {
        let (from, to) = (PathBuf::from(sample("..")), folder("repository"));
        let listed = output(&mut command(
            "git ls-files -z --cached --others --exclude-standard",
            &from,
        ));
        for name in listed.split('\0').filter(|name| from.join(name).is_file()) {
            let (from, to) = (from.join(name), to.join(name));
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            match from.read_link() {
                Ok(link) => std::os::unix::fs::symlink(link, to).unwrap(),
                Err(_) => drop(fs::copy(from, to).unwrap()),
            }
        }
        for step in [
            "init --initial-branch=main",
            "add --all",
            "commit --message=Snapshot",
        ] {
            let mut git = command(&format!("git -c user.name=test -c user.email= {step}"), &to);
            output(git.env("GIT_CONFIG_GLOBAL", "/dev/null"));
        }
        to
    })
}

fn url() -> String {
    format!("file://{}", repository().display())
}

/// Cargo assumes that its git checkouts never change, so it would install another commit's build
/// from the target folder. Removes what a build made of our code, and says whether any was old.
fn remove_own_libraries(messages: &[u8]) -> bool {
    let mut was_old = false;
    for message in serde_json::Deserializer::from_slice(messages).into_iter::<Value>() {
        let message = message.unwrap();
        let is_own = message["target"]["name"]
            .as_str()
            .is_some_and(|name| name.starts_with("foldstream"));
        if is_own && message["target"]["kind"][0] == "lib" {
            was_old |= message["fresh"] == true;
            for file in message["filenames"].as_array().unwrap() {
                fs::remove_file(file.as_str().unwrap()).unwrap();
            }
        }
    }
    was_old
}

/// Installs the binary from `source`, checks that it runs the demo, and gives its path.
fn install(name: &str, source: &[String]) -> PathBuf {
    let root = folder(name);
    let mut cargo = command(
        "cargo install --debug --locked --root . --target-dir",
        &root,
    );
    cargo
        .arg(target())
        .args(source)
        .args(["--force", "--message-format=json-render-diagnostics"]);
    let mut attempts = (0..2).map(|_| cargo.output().unwrap());
    let ran = attempts
        .find(|ran| !remove_own_libraries(&ran.stdout))
        .expect("an old build was used");
    assert!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr)
    );
    let binary = root.join("bin/foldstream");
    let shown = output(
        Command::new(&binary)
            .arg("demo")
            .current_dir(root)
            .env_clear()
            .envs(ISOLATION),
    );
    let manual = fs::read_to_string(sample("../docs/commands.md")).unwrap();
    assert!(
        shown.contains("reserve-stock") && manual.contains(&shown),
        "{shown}"
    );
    binary
}

#[test]
#[ignore = "compiles for minutes: run scripts/test install"]
fn installed_from_its_packages_it_runs_the_demo_and_writes_the_template() {
    let _turn = TURN.lock();
    let unpacked = folder("packages");
    let mut package = command(
        "cargo package --no-verify --locked --offline --target-dir",
        repository(),
    );
    package.arg(&unpacked);
    let names = [
        "",
        "-lambda",
        "-local",
        "-log",
        "-messaging",
        "-projection",
        "-shop",
    ];
    let names = names.map(|suffix| format!("foldstream{suffix}"));
    output(package.args(names.iter().map(|name| format!("--package={name}"))));

    let mut source = Vec::from(PROFILE.map(String::from));
    for name in names {
        let stem = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        // With the archive's own times, which are fixed, cargo would keep the last run's build.
        output(&mut command(
            &format!("tar -xmzf package/{stem}.crate"),
            &unpacked,
        ));
        let path = unpacked.join(stem);
        let licence = fs::read_to_string(path.join("LICENSE-MIT")).unwrap();
        assert!(licence.contains("Permission is hereby granted"), "{name}");
        source.push(match &*name {
            "foldstream" => format!("--path={}", path.display()),
            _ => format!("--config=patch.crates-io.{name}.path={path:?}"),
        });
    }
    let binary = install("from-packages", &source);

    let place = folder("written");
    output(
        Command::new(binary)
            .args(["new", "bank", "--git", &url()])
            .current_dir(&place),
    );
    let template = fs::read_to_string(place.join("bank/template.yaml")).unwrap();
    assert!(template.contains("Handler: projector"));
}

#[test]
#[ignore = "compiles for minutes, and needs sam and cargo-lambda: run scripts/test install"]
fn installed_from_git_it_runs_the_demo_and_makes_an_application_that_follows_the_tutorial() {
    let _turn = TURN.lock();
    let binary = install(
        "from-git",
        &[format!("--git={}", url()), "foldstream".into()],
    );
    let app = application::App::new(&binary);
    app.passes_its_tests_and_lints();
    app.serves_cargo_lambda();
    app.takes_common_crates_without_a_new_build_of_the_sdk();
    app.follows_the_tutorial();
    app.has_a_sound_template_whatever_it_needs();
    app.was_linted();
}

#[test]
#[ignore = "compiles for minutes, and needs sam: run scripts/test install"]
fn an_application_from_the_first_release_still_builds_and_takes_a_new_template() {
    let _turn = TURN.lock();
    application::App::released().still_works();
}
