use std::path::{Path, PathBuf};
use std::{fs, io, process};

use serde_json::json;

use crate::error::{Error, Result};
use crate::options::Options;
use crate::output;
use crate::starter::{self, Source};

const EXAMPLES: &str = "Examples:
  foldstream new bank
  foldstream new bank --path ../foldstream
  foldstream new bank --git URL --rev COMMIT";

/// Write a small working application of your own
///
/// It has an aggregate, a projection with an effect, their tests, the functions' binary, a command
/// line like this one, a SAM template, a deploy workflow and sample events.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Command {
    /// The folder to create. Its name is that of the package, its command and its stack
    name: PathBuf,
    /// Depend on foldstream in this git repository
    #[arg(long, value_name = "URL", conflicts_with = "path")]
    git: Option<String>,
    /// With --git: the commit or tag to use
    #[arg(long, value_name = "REV", requires = "git")]
    rev: Option<String>,
    /// Depend on this clone of foldstream [default: the one that this program was built from]
    #[arg(long, value_name = "FOLDER")]
    path: Option<PathBuf>,
}

impl Command {
    pub fn run(self, options: &Options) -> Result<()> {
        // `.` and `..` do not say what the folder is called.
        let named = match self.name.file_name() {
            Some(_) => self.name.clone(),
            None => self.name.canonicalize()?,
        };
        let name = named.file_name().unwrap_or_default().to_string_lossy();
        starter::check_name(&name)?;
        let source = match (self.git, self.path) {
            (Some(url), _) => Source::git(url, self.rev)?,
            (None, Some(path)) => Source::clone_at(&path)?,
            (None, None) => Source::own_clone()?,
        };
        let (files, folder) = (starter::files(&name, &source)?, self.name.display());
        write(&self.name, &files)
            .map_err(|why| Error::new(format!("cannot create {folder}: {why}")))?;
        trim_lock_file(&self.name);
        if options.json {
            let paths: Vec<_> = files.iter().map(|(path, _)| path).collect();
            return output::line(json!({"folder": folder.to_string(), "files": paths}));
        }
        output::line(format_args!(
            "Created {folder}, which takes foldstream from {source}. In that folder:"
        ))?;
        output::verbatim(
            b"\n  cargo test                  the first build takes some minutes\
              \n  cargo run -- demo           runs the sample events, on this machine\
              \n  sam build && sam deploy     deploys it to your AWS account\n",
        )
    }
}

/// The lock file is foldstream's own, with more in it than the application needs. If cargo cannot
/// cut it down now, without the network, the first build does.
fn trim_lock_file(folder: &Path) {
    let mut cargo = process::Command::new("cargo");
    let _ = cargo
        .args(["update", "--workspace", "--offline"])
        .current_dir(folder)
        .output();
}

fn write(folder: &Path, files: &[(String, String)]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // A fresh clone of the user's own empty repository is as good as no folder.
    for entry in fs::read_dir(folder)? {
        if entry?.file_name() != ".git" {
            return Err(io::Error::other("it exists and is not empty"));
        }
    }
    for (path, text) in files {
        let path = folder.join(path);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, text)?;
    }
    Ok(())
}
