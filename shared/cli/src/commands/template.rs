use std::fs;
use std::path::Path;

use foldstream_projection::Application;
use serde_json::json;

use crate::error::{Error, Result};
use crate::input::Input;
use crate::options::Options;
use crate::template::{self, FILE, Layout, Needs, OVERRIDES};

/// Write template.yaml from the application
///
/// Run it in the application's top folder, after a change of destinations, indexes or what is
/// served, and after an update of foldstream. template.overrides.yaml is merged in.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  foldstream template\n  foldstream template --check")]
pub(super) struct Command {
    /// Write nothing, and fail if the file is not what would be written
    #[arg(long)]
    check: bool,
    /// Write it even if edits are lost, or the next deploy deletes resources
    #[arg(long, conflicts_with = "check")]
    force: bool,
}

impl Command {
    pub fn run(self, options: &Options, application: &Application) -> Result<()> {
        application.validate()?;
        let read = |name: &str| {
            Path::new(name)
                .exists()
                .then(|| Input::read(name.as_ref()))
                .transpose()
        };
        if Path::new("template.overrides.yml").exists() {
            return Err(Error::new(format!(
                "rename template.overrides.yml to {OVERRIDES}"
            )));
        }
        let old =
            read(FILE)?.map(|it| it.text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        let needs = Needs::of(
            application,
            &layout()?,
            old.as_deref().map_or(0, template::slots_in),
        )?;
        let new = template::render(&needs, read(OVERRIDES)?.as_ref())?;
        if old.as_ref() == Some(&new) {
            return options.print(
                format_args!("{FILE} is up to date."),
                json!({"written": false}),
            );
        }
        if self.check {
            return Err(Error::new(format!(
                "{}; run `template`, and commit the result",
                drift(old.as_deref(), &new)
            )));
        }
        let objections = old
            .map(|old| template::objections(&old, &new))
            .unwrap_or_default();
        if !self.force && !objections.is_empty() {
            return Err(Error::new(format!(
                "{FILE} was left as it is: {}. Add --force to write it all the same",
                objections.join("; ")
            )));
        }
        fs::write(FILE, new).map_err(|why| Error::new(format!("cannot write {FILE}: {why}")))?;
        options.print(format_args!("Wrote {FILE}."), json!({"written": true}))
    }
}

fn layout() -> Result<Layout> {
    if Path::new("function/Cargo.toml").is_file() {
        return Ok(Layout::OneBinary);
    }
    let folders = fs::read_dir("functions")
        .map_err(|_| Error::new("run this in the application's top folder, which has the folder `function` or `functions`"))?;
    let packages = folders
        .flatten()
        .filter(|it| it.path().join("Cargo.toml").is_file());
    Ok(Layout::Named(
        packages
            .map(|it| it.file_name().to_string_lossy().into())
            .collect(),
    ))
}

fn drift(old: Option<&str>, new: &str) -> String {
    let Some(old) = old else {
        return format!("there is no {FILE}");
    };
    // The checksum differs whenever anything else does, and says nothing.
    let mut lines = (1..).zip(old.lines().zip(new.lines())).skip(2);
    match lines.find(|(_, (old, new))| old != new) {
        Some((line, (_, new))) => {
            format!("{FILE} has drifted from the application: line {line} should be {new:?}")
        }
        None => format!("{FILE} has drifted from the application"),
    }
}
