//! `template`, with the shop. What it writes for other applications is tested beside its code.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::{Ran, sample};

fn template(folder: impl AsRef<Path>, arguments: &[&str]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_foldstream"));
    command
        .arg("template")
        .args(arguments)
        .current_dir(folder)
        .env_clear();
    Ran::of(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    )
}

#[test]
fn this_repositorys_template_is_the_one_that_the_shop_gives() {
    template(sample(".."), &["--check"]).ok();
}

#[test]
fn a_released_template_is_replaced_only_on_request_and_keeps_every_name() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, file) = (scratch.path(), scratch.path().join("template.yaml"));
    let add = |function: &str| {
        fs::create_dir_all(folder.join("functions").join(function)).unwrap();
        fs::write(
            folder.join("functions").join(function).join("Cargo.toml"),
            "",
        )
        .unwrap();
    };
    template(folder, &[]).fails_with("top folder");
    [
        "setup",
        "publisher",
        "projector",
        "subscriber",
        "outbox",
        "backfill",
    ]
    .into_iter()
    .for_each(add);
    template(folder, &[]).fails_with("add the package functions/api");
    add("api");
    template(folder, &[]).fails_with("add the package functions/mirror");
    add("mirror");
    template(folder, &["--check"]).fails_with("there is no template.yaml");

    let released =
        fs::read_to_string(sample("../tests/deployment/released/template.yaml")).unwrap();
    fs::write(&file, &released).unwrap();
    template(folder, &[])
        .fails_with("move any edits of yours to template.overrides.yaml. Add --force");
    assert_eq!(fs::read_to_string(&file).unwrap(), released);
    template(folder, &["--force"]).ok();
    let written = fs::read_to_string(&file).unwrap();
    // Parameters, conditions, resources and outputs.
    let names = released
        .lines()
        .filter_map(|it| it.strip_prefix("  ")?.split_once(':'));
    for (name, _) in names.filter(|(name, _)| name.starts_with(char::is_uppercase)) {
        assert!(written.contains(&format!("\n  {name}:")), "{name}");
    }

    fs::write(&file, written.replace('\n', "\r\n")).unwrap();
    template(folder, &["--check"]).ok();
    fs::write(
        folder.join("template.overrides.yaml"),
        "Globals: {Function: {Timeout: 30}}",
    )
    .unwrap();
    template(folder, &["--check"]).fails_with(r#"should be "    Timeout: 30""#);
    template(folder, &[]).ok();
    template(folder, &["--check"]).ok();
}
