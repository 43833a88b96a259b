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
fn the_sam_files_are_the_repositorys_but_for_the_name_and_find_their_functions() {
    let scratch = tempfile::tempdir().unwrap();
    let app = scratch.path().join("my-bank");
    new(&app, &[]).ok();
    let read = |name| {
        [app.join(name), sample(&format!("../{name}")).into()]
            .map(|path| fs::read_to_string(path).unwrap())
    };
    let [made, original] = read("template.yaml");
    assert_eq!(made.matches("my-bank").count(), 2);
    assert_eq!(
        made.replace("\"my-bank\"", "my-bank")
            .replace("my-bank", "foldstream"),
        original.replace(r#""false" # New applications are exclusive."#, r#""true""#)
    );
    assert!(made.contains("control items.\n    Default: \"true\"\n"));
    assert!(read("samconfig.toml")[0].contains(r#"stack_name = "my-bank""#));

    let paths = made.lines().filter_map(|line| line.split_once("Uri: "));
    let mut named: Vec<_> = paths.map(|(_, path)| app.join(path)).collect();
    let written = app.join("functions").read_dir().unwrap();
    let mut written: Vec<_> = written.map(|entry| entry.unwrap().path()).collect();
    named.sort();
    written.sort();
    assert_eq!(named, written);
}

#[test]
fn cargo_reads_a_dependency_by_path_or_by_git() {
    let scratch = tempfile::tempdir().unwrap();
    let clone = Path::new(&sample("..")).canonicalize().unwrap();
    let by_path = format!(r#""path":"{}/shared/event-log""#, clone.display());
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
        "projector",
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
