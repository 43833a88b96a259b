//! What `new` writes. That it builds is shown in `install`.

use std::fs;
use std::path::Path;

use crate::{Ran, Variables, run, sample};

fn new(folder: &Path, arguments: &[&str]) -> Ran {
    run(
        &Variables::new(),
        &[&["new", folder.to_str().unwrap()], arguments].concat(),
        "",
    )
}

#[test]
fn it_has_three_packages_one_function_binary_and_its_own_name_in_the_sam_files() {
    let scratch = tempfile::tempdir().unwrap();
    let app = scratch.path().join("my-bank");
    let made = new(&app, &["--json"]).json_lines().remove(0);
    let files = made["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it.as_str().unwrap());
    assert_eq!(
        Vec::from_iter(files.filter(|it| it.contains("Cargo."))),
        [
            "Cargo.toml",
            "Cargo.lock",
            "cli/Cargo.toml",
            "function/Cargo.toml"
        ]
    );

    let [template, config] =
        ["template.yaml", "samconfig.toml"].map(|it| fs::read_to_string(app.join(it)).unwrap());
    let values = |key| {
        Vec::from_iter(
            template
                .lines()
                .filter_map(|it| it.trim().strip_prefix(key)),
        )
    };
    assert_eq!(
        values("Handler: "),
        [
            "setup",
            "publisher",
            "relay",
            "projector",
            "outbox",
            "api",
            "backfill"
        ]
    );
    assert_eq!(values("CodeUri: "), ["function"; 7]);
    assert!(
        template.contains(
            "Default: \"my-bank\"
"
        ) && template.contains(
            "Default: \"true\"
    Description: Whether evt"
        )
    );
    for stack in ["my-bank", "my-bank-staging", "my-bank-production"] {
        assert!(config.contains(&format!("stack_name = \"{stack}\"")));
    }
}

#[test]
fn cargo_reads_a_dependency_by_path_or_by_git() {
    let scratch = tempfile::tempdir().unwrap();
    let clone = Path::new(&sample("..")).canonicalize().unwrap();
    let by_path = format!(r#""path":"{}/shared/app""#, clone.display());
    for (name, arguments, expected) in [
        ("own", &[][..], &*by_path),
        ("type", &["--path", &sample("..")], &by_path),
        (
            "git",
            &["--git", "file:///a/b", "--rev", "v1"],
            "git+file:///a/b?rev=v1",
        ),
    ] {
        let app = scratch.path().join(name);
        new(&app, arguments).ok();
        let read = std::process::Command::new(env!("CARGO"))
            .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
            .current_dir(app)
            .output()
            .unwrap();
        let [out, err] = [read.stdout, read.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(out.contains(expected) && err.is_empty(), "{out}{err}");
    }
}

#[test]
fn a_bad_name_source_or_folder_is_refused_and_nothing_is_written() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    for name in [
        "my_bank",
        "9lives",
        "a\"b",
        "function",
        "foldstream",
        &"a".repeat(41),
    ] {
        new(&at(name), &[]).fails_with("cannot name an application");
    }
    new(&at("a"), &["--git", "git@host:repository"]).fails_with("ssh://");
    new(&at("a"), &["--path", &sample("")]).fails_with("not the top folder");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);

    fs::create_dir(at("a")).unwrap();
    fs::write(at("a/README.md"), "mine").unwrap();
    new(&at("a"), &[]).fails_with("not empty");
    assert_eq!(fs::read_to_string(at("a/README.md")).unwrap(), "mine");
}

#[test]
fn the_current_folder_gives_its_name() {
    let scratch = tempfile::tempdir().unwrap();
    let app = scratch.path().join("bank");
    fs::create_dir(&app).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_foldstream"));
    assert!(
        command
            .args(["new", "."])
            .current_dir(&app)
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(
        fs::read_to_string(app.join("Cargo.toml"))
            .unwrap()
            .contains("name = \"bank\"")
    );
}
