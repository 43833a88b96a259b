//! Merging the user's overrides into the template's text, so that the rest keeps its comments.
//!
//! Maps merge, lists are added to, and anything else is replaced. `null` removes a key, and
//! `!Replace` keeps a map or a list from being merged.

use super::yaml::{self, Member, Node, Value};
use crate::input::LineError;

const SECTIONS: [&str; 11] = [
    "AWSTemplateFormatVersion",
    "Transform",
    "Description",
    "Metadata",
    "Parameters",
    "Rules",
    "Mappings",
    "Conditions",
    "Globals",
    "Resources",
    "Outputs",
];
/// What a new entry of each section must have. One that lacks it is most likely a misspelt name.
const REQUIRED: [(&str, &str); 3] = [
    ("Resources", "Type"),
    ("Parameters", "Type"),
    ("Outputs", "Value"),
];

pub(super) fn into_text(template: &str, overrides: &Value) -> Result<String, LineError> {
    if overrides.node == Node::Empty {
        return Ok(template.to_owned());
    }
    let sections = overrides
        .as_map()
        .ok_or_else(|| LineError::new(1, "it must be a map of sections, such as Resources"))?;
    if let Some(it) = sections.iter().find(|it| !SECTIONS.contains(&&*it.key)) {
        return Err(LineError::new(
            it.line,
            format!("{:?} is no section of a template", it.key),
        ));
    }
    let known = yaml::parse(template)?;
    for (section, required) in REQUIRED {
        let entries = overrides
            .get(section)
            .and_then(Value::as_map)
            .unwrap_or_default();
        let is_new = |it: &&Member| {
            known
                .get(section)
                .and_then(|all| all.get(&it.key))
                .is_none()
        };
        if let Some(it) = entries
            .iter()
            .filter(is_new)
            .find(|it| it.value.get(required).is_none())
        {
            let why = format!(
                "{section} has no {:?} to change, and a new one needs a {required}",
                it.key
            );
            return Err(LineError::new(it.line, why));
        }
    }
    merge_block(template, 0, sections)
}

/// One key of a block of the template.
struct Entry {
    /// The comments and blank lines above it.
    lead: String,
    text: String,
}

/// The template indents by two spaces, and has no key in quotes.
fn entries(block: &str, indent: usize) -> (Vec<Entry>, String) {
    let (mut entries, mut lead) = (Vec::<Entry>::new(), String::new());
    for line in block.split_inclusive('\n') {
        let is_deeper = line.len() - line.trim_start_matches(' ').len() > indent;
        match entries.last_mut() {
            Some(entry) if is_deeper => entry.text += &(std::mem::take(&mut lead) + line),
            _ if line.trim().is_empty() || line.trim_start().starts_with('#') => lead += line,
            _ => entries.push(Entry {
                lead: std::mem::take(&mut lead),
                text: line.to_owned(),
            }),
        }
    }
    (entries, lead)
}

fn merge_block(block: &str, indent: usize, overrides: &[Member]) -> Result<String, LineError> {
    let (mut entries, tail) = entries(block, indent);
    let is_spaced = entries.iter().any(|it| it.lead.starts_with('\n'));
    for new in overrides.iter().filter(|it| it.value != Value::default()) {
        let key_line = format!("{:indent$}{}:", "", new.key);
        let is_it = |it: &&mut Entry| {
            it.text
                .strip_prefix(&key_line)
                .is_some_and(|it| it.starts_with([' ', '\n']))
        };
        let Some(entry) = entries.iter_mut().find(is_it) else {
            let lead = if is_spaced { "\n" } else { "" }.to_owned();
            entries.push(Entry {
                lead,
                text: merged(None, new)?
                    .map(|it| it.text(indent))
                    .unwrap_or_default(),
            });
            continue;
        };
        let old = yaml::parse(&entry.text)?.get(&new.key).cloned();
        let inner = entry.text.strip_prefix(&format!("{key_line}\n"));
        entry.text = match (
            inner,
            old.as_ref().and_then(Value::as_map),
            new.value.as_map(),
        ) {
            (Some(inner), Some(_), Some(members)) => {
                format!("{key_line}\n{}", merge_block(inner, indent + 2, members)?)
            }
            _ => merged(old, new)?
                .map(|it| it.text(indent))
                .unwrap_or_default(),
        };
    }
    Ok(String::from_iter(entries.into_iter().map(|it| it.lead + &it.text)) + &tail)
}

/// `None` if it is removed.
fn merged(old: Option<Value>, new: &Member) -> Result<Option<Member>, LineError> {
    let plain = |node| Value { tag: None, node };
    let value = match (old, new.value.tag.as_deref(), &new.value.node) {
        (None, None, Node::Plain(text)) if text == "null" => {
            return Err(LineError::new(
                new.line,
                format!("there is no {:?} to remove", new.key),
            ));
        }
        (_, None, Node::Plain(text)) if text == "null" => return Ok(None),
        (Some(old), None, Node::Empty) => old,
        (_, Some("Replace"), node) => plain(node.clone()),
        (
            Some(Value {
                tag: None,
                node: Node::List(old),
            }),
            None,
            Node::List(added),
        ) => plain(Node::List([&old[..], added].concat())),
        (
            Some(Value {
                tag: None,
                node: Node::Map(mut members),
            }),
            None,
            Node::Map(changes),
        ) => {
            for change in changes {
                let place = members.iter().position(|it| it.key == change.key);
                let old = place.map(|place| members.remove(place).value);
                let place = place.unwrap_or(members.len());
                members.splice(place..place, merged(old, change)?);
            }
            plain(Node::Map(members))
        }
        (_, None, Node::Map(members)) => {
            let members = members.iter().filter_map(|it| merged(None, it).transpose());
            plain(Node::Map(members.collect::<Result<_, _>>()?))
        }
        _ => new.value.clone(),
    };
    Ok(Some(Member {
        line: new.line,
        key: new.key.clone(),
        value,
    }))
}
