//! An application's SAM template. Pure: what it needs and the user's overrides in, text out.

mod merge;
mod needs;
mod yaml;

use std::collections::BTreeSet;

pub(crate) use self::needs::{Destination, Layout, Needs};
use self::yaml::Value;
use crate::error::{Error, Result};
use crate::input::Input;

pub(crate) const FILE: &str = "template.yaml";
pub(crate) const OVERRIDES: &str = "template.overrides.yaml";

const HEADER: &str = "\
# Written by the `template` command, from the application. Do not edit it: your own resources and
# settings go in template.overrides.yaml. This checksum shows whether someone has: ";

pub(crate) fn render(needs: &Needs, overrides: Option<&Input>) -> Result<String> {
    let mut jinja = minijinja::Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_keep_trailing_newline(true);
    jinja.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    let source = include_str!("stack.yaml.j2").replace("\r\n", "\n");
    let mut body = jinja.render_str(&source, needs)?;
    // The rest is fixed text, so only a destination's name can be there twice.
    yaml::parse(&body).map_err(|why| {
        Error::new(format!("a destination's variable gives it a name that the stack has already, so rename that variable ({})", why.cause))
    })?;
    if let Some(input) = overrides {
        let merged = yaml::parse(&input.text).and_then(|it| merge::into_text(&body, &it));
        body = merged.map_err(|fault| fault.in_file(&input.name))?;
    }
    Ok(format!("{HEADER}{}\n{body}", checksum(&body)))
}

fn checksum(body: &str) -> String {
    format!("{:x}", md5::compute(body))[..8].to_owned()
}

/// How many index slots a template has.
pub(crate) fn slots_in(template: &str) -> usize {
    (1..)
        .take_while(|slot| template.contains(&format!("_index{slot}pk")))
        .count()
}

/// What would be lost, or could not be deployed, if `new` took the place of `old`.
pub(crate) fn objections(old: &str, new: &str) -> Vec<String> {
    let mut objections = Vec::new();
    let signed = old.strip_prefix(HEADER).and_then(|it| it.split_once('\n'));
    if signed.is_none_or(|(sum, body)| sum != checksum(body)) {
        objections.push(format!(
            "it is not as this command wrote it, so first move any edits of yours to {OVERRIDES}"
        ));
    }
    let gone = Vec::from_iter(&resources(old) - &resources(new));
    if !gone.is_empty() {
        objections.push(format!(
            "the next deploy would delete {}, with any messages in them",
            gone.join(", ")
        ));
    }
    if slots_in(new) > slots_in(old) + 1 {
        objections
            .push("it would add two indexes, and a deployed table takes one at a time".into());
    }
    objections
}

fn resources(template: &str) -> BTreeSet<String> {
    let template = yaml::parse(template).unwrap_or_default();
    let resources = template.get("Resources").and_then(Value::as_map);
    resources
        .into_iter()
        .flatten()
        .map(|it| it.key.clone())
        .collect()
}

#[cfg(test)]
mod tests;
