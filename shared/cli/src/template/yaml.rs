//! YAML as CloudFormation takes it. The crate's own loader would drop `!Ref` and its kind.

use std::str::Chars;

use serde_json::json;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::input::LineError;

/// Far more than a template has, and little enough for the stack.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Value {
    /// Without its `!`.
    pub tag: Option<String>,
    pub node: Node,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Node {
    /// Nothing follows the key.
    #[default]
    Empty,
    /// Without quotes, so it may be a number or a boolean.
    Plain(String),
    Text(String),
    List(Vec<Value>),
    Map(Vec<Member>),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Member {
    pub line: usize,
    pub key: String,
    pub value: Value,
}

pub(super) fn parse(text: &str) -> Result<Value, LineError> {
    let mut parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let first = next(&mut parser, 0)?;
    match next(&mut parser, 0)? {
        Some((line, it)) if it.node != Node::Empty => {
            Err(LineError::new(line, "a second document starts here"))
        }
        _ => Ok(first.map(|(_, it)| it).unwrap_or_default()),
    }
}

/// The next value with its line, or `None` at the end of a list, a map or the text.
fn next(parser: &mut Parser<Chars<'_>>, depth: usize) -> Result<Option<(usize, Value)>, LineError> {
    let (event, place) = parser
        .next_token()
        .map_err(|it| LineError::new(it.marker().line(), it.info()))?;
    let fault = |why: &str| Err(LineError::new(place.line(), why));
    let (node, tag) = match event {
        Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {
            return next(parser, depth);
        }
        _ if depth > MAX_DEPTH => return fault("this is nested too deeply"),
        Event::Alias(_) => return fault("CloudFormation takes no YAML aliases"),
        Event::Scalar(text, TScalarStyle::Plain, _, tag) if matches!(&*text, "" | "~") => {
            (Node::Empty, tag)
        }
        Event::Scalar(text, TScalarStyle::Plain, _, tag) if !text.contains('\n') => {
            (Node::Plain(text), tag)
        }
        Event::Scalar(text, _, _, tag) => (Node::Text(text), tag),
        Event::SequenceStart(_, tag) => {
            let mut items = Vec::new();
            while let Some((_, item)) = next(parser, depth + 1)? {
                items.push(item);
            }
            (Node::List(items), tag)
        }
        Event::MappingStart(_, tag) => (Node::Map(members(parser, depth + 1)?), tag),
        _ => return Ok(None),
    };
    match tag {
        Some(tag) if tag.handle != "!" => fault("CloudFormation takes no YAML types"),
        tag => Ok(Some((
            place.line(),
            Value {
                tag: tag.map(|it| it.suffix),
                node,
            },
        ))),
    }
}

fn members(parser: &mut Parser<Chars<'_>>, depth: usize) -> Result<Vec<Member>, LineError> {
    let (mut members, mut seen) = (Vec::new(), std::collections::HashSet::new());
    while let Some((line, key)) = next(parser, depth)? {
        let (Node::Plain(key) | Node::Text(key)) = key.node else {
            return Err(LineError::new(line, "a key must be text"));
        };
        if !seen.insert(key.clone()) {
            return Err(LineError::new(line, format!("{key:?} is there twice")));
        }
        let value = next(parser, depth)?.map(|(_, it)| it).unwrap_or_default();
        members.push(Member { line, key, value });
    }
    Ok(members)
}

impl Value {
    /// Its members, if it is a map and no function.
    pub fn as_map(&self) -> Option<&[Member]> {
        match (&self.tag, &self.node) {
            (None, Node::Map(members)) => Some(members),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_map()?
            .iter()
            .find(|it| it.key == key)
            .map(|it| &it.value)
    }

    /// What follows a key's colon or a list's dash at this indentation, to the end of its last line.
    fn text(&self, indent: usize) -> String {
        let tag = self
            .tag
            .as_ref()
            .map_or(String::new(), |tag| format!(" !{tag}"));
        let inner = indent + 2;
        tag + &match &self.node {
            Node::Empty => "\n".into(),
            Node::Plain(text) => format!(" {text}\n"),
            Node::Text(text) => format!(" {}\n", json!(text)),
            Node::List(items) if items.is_empty() => " []\n".into(),
            Node::Map(members) if members.is_empty() => " {}\n".into(),
            Node::List(items) => items.iter().fold("\n".into(), |text: String, item| {
                let item_text = item.text(inner);
                // A map starts on the line of its dash.
                let item_text = match item.as_map() {
                    Some([_, ..]) => format!(" {}", item_text.trim_start()),
                    _ => item_text,
                };
                format!("{text}{:inner$}-{item_text}", "")
            }),
            Node::Map(members) => members
                .iter()
                .fold("\n".into(), |text: String, it| text + &it.text(inner)),
        }
    }
}

impl Member {
    /// Its lines, at this indentation.
    pub fn text(&self, indent: usize) -> String {
        let is_plain = self.key.starts_with(|it: char| it.is_ascii_alphabetic())
            && self
                .key
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "_:.-".contains(it));
        let key = if is_plain {
            self.key.clone()
        } else {
            json!(self.key).to_string()
        };
        format!("{:indent$}{key}:{}", "", self.value.text(indent))
    }
}
