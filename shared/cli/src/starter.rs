//! The files of a new application. Their texts are in the folder `starter`.

use std::fmt;
use std::path::{Path, PathBuf};

use foldstream_projection::Address;
use serde_json::json;

use crate::error::{Error, Result};
use crate::input::{EventFile, Input};
use crate::lambda_event;
use crate::template::{self, Destination, Needs};

/// Leaves room in the names that AWS derives from the stack's.
const MAX_NAME_BYTES: usize = 40;
/// Folders that cargo keeps beside its binaries, and the application's own dependencies.
const TAKEN: [&str; 10] = [
    "foldstream",
    "function",
    "build",
    "deps",
    "examples",
    "incremental",
    "serde",
    "thiserror",
    "tokio",
    "test",
];

macro_rules! text {
    ($name:expr) => {
        include_str!(concat!("../starter/", $name))
    };
}

/// Manifests have another name here, since cargo leaves a folder that has one out of a package.
const TEXTS: [(&str, &str); 17] = [
    (".github/workflows/deploy.yml", text!("deploy.yml")),
    (".gitignore", text!("gitignore")),
    ("Cargo.toml", text!("Cargo.toml.in")),
    ("Cargo.lock", text!(env!("STARTER_LOCK"))),
    ("README.md", text!("README.md")),
    ("cli/Cargo.toml", text!("cli/Cargo.toml.in")),
    ("cli/src/main.rs", text!("cli/main.rs")),
    ("events/sample.jsonl", text!("sample.jsonl")),
    ("events/outbox/schedule.json", "{}\n"),
    ("function/Cargo.toml", text!("function/Cargo.toml.in")),
    ("function/src/main.rs", text!("function/main.rs")),
    ("samconfig.toml", text!("samconfig.toml")),
    ("src/account.rs", text!("src/account.rs")),
    ("src/balances.rs", text!("src/balances.rs")),
    ("src/fees.rs", text!("src/fees.rs")),
    ("src/lib.rs", text!("src/lib.rs")),
    ("tests/whole_system.rs", text!("tests/whole_system.rs")),
];

/// Where the application gets foldstream.
pub(crate) enum Source {
    Git { url: String, rev: Option<String> },
    Clone(String),
}

impl Source {
    pub fn git(url: String, rev: Option<String>) -> Result<Self> {
        if !url.contains("://") {
            return Err(Error::new(format!(
                "cargo does not take {url:?} as a git URL: write https://HOST/PATH, \
                 ssh://git@HOST/PATH or file:///PATH"
            )));
        }
        Ok(Self::Git { url, rev })
    }

    pub fn clone_at(path: &Path) -> Result<Self> {
        let refuse = |why| Error::new(format!("{} {why}", path.display()));
        if !path.join("shared/app/Cargo.toml").is_file() {
            return Err(refuse("is not the top folder of a clone of foldstream"));
        }
        let whole = path.canonicalize()?.into_os_string().into_string();
        let whole = whole.map_err(|_| refuse("has a name that is not Unicode"))?;
        // Windows's canonical form takes no forward slashes after it.
        Ok(Self::Clone(whole.trim_start_matches(r"\\?\").into()))
    }

    /// The clone that this program was built in. Cargo's own checkouts come and go, so not those.
    pub fn own_clone() -> Result<Self> {
        let top = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..");
        let found = Self::clone_at(&top)
            .ok()
            .filter(|_| !top.join(".cargo-ok").exists());
        found.ok_or_else(|| {
            Error::new("say where the application gets foldstream: --git URL, or --path to a clone")
        })
    }

    /// JSON's strings are also TOML's.
    fn dependency(&self) -> String {
        match self {
            Self::Git { url, rev: None } => format!("git = {}", json!(url)),
            Self::Git { url, rev } => format!("git = {}, rev = {}", json!(url), json!(rev)),
            Self::Clone(top) => format!("path = {}", json!(format!("{top}/shared/app"))),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Git { url: place, .. } | Self::Clone(place)) = self;
        f.write_str(place)
    }
}

/// The name must suit a package, a binary and a CloudFormation stack.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let fault =
        if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(allowed) {
            "use letters, digits and hyphens, and start with a letter".into()
        } else if name.len() > MAX_NAME_BYTES {
            format!("it is longer than {MAX_NAME_BYTES} characters")
        } else if TAKEN.contains(&name) || name.starts_with("foldstream-") {
            "the application already has something of that name".into()
        } else {
            return Ok(());
        };
    Err(Error::new(format!(
        "{name:?} cannot name an application: {fault}"
    )))
}

/// Each file's path and text.
pub(crate) fn files(name: &str, source: &Source) -> Result<Vec<(String, String)>> {
    let fill = |text: &str| {
        text.replace("\r\n", "\n")
            .replace("{{name}}", name)
            .replace("{{rust}}", env!("CARGO_PKG_RUST_VERSION"))
            .replace("{{source}}", &source.dependency())
    };
    let mut files = Vec::from(TEXTS.map(|(path, text)| (path.to_owned(), fill(text))));
    let overrides = Input::new(
        template::OVERRIDES.into(),
        fill(text!("template.overrides.yaml")).into(),
    )?;
    files.push((
        template::FILE.into(),
        template::render(&needs()?, Some(&overrides))?,
    ));
    files.push((overrides.name, overrides.text));

    let sample = Input::new("the sample".into(), text!("sample.jsonl").into())?;
    let sample = EventFile::parse(&sample)?;
    for function in lambda_event::FED {
        let event = lambda_event::build(*function, &sample, name)?;
        files.push((
            format!("events/{}/sample.json", function.name()),
            format!("{event:#}\n"),
        ));
    }
    Ok(files)
}

/// Those of the application in `starter`, which is not compiled into this program. A test of the
/// installation runs its `template --check`.
fn needs() -> Result<Needs> {
    Ok(Needs {
        one_binary: true,
        projector: true,
        backfill: true,
        api: true,
        relay: true,
        appends: true,
        projector_has_effects: true,
        destinations: vec![Destination::at(&Address::Queue(
            "EFFECTS_QUEUE_URL".into(),
        ))?],
        ..Needs::default()
    })
}
