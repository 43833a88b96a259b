//! How a row differs from what it was.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use serde_json::value::RawValue;

use crate::report::cut;

/// Keeps one long value from pushing the other fields off the line.
const MAX_VALUE_CHARS: usize = 100;

/// A field, and its JSON before and after. `None` where the row lacks it.
pub(crate) struct FieldChange<'a> {
    name: String,
    before: Option<&'a str>,
    after: Option<&'a str>,
}

/// The changed fields, by name. Each row is a JSON object, or `None` if it is absent.
pub(crate) fn between<'a>(before: Option<&'a str>, after: Option<&'a str>) -> Vec<FieldChange<'a>> {
    let fields = |row: Option<&'a str>| -> BTreeMap<String, &'a RawValue> {
        row.and_then(|it| serde_json::from_str(it).ok())
            .unwrap_or_default()
    };
    let (before, after) = (fields(before), fields(after));
    let names = BTreeSet::from_iter(before.keys().chain(after.keys())).into_iter();
    let changes = names.map(|name| FieldChange {
        name: name.clone(),
        before: before.get(name).map(|it| it.get()),
        after: after.get(name).map(|it| it.get()),
    });
    changes.filter(|it| it.before != it.after).collect()
}

/// A phrase for each change, for people.
pub(crate) fn describe(before: Option<&str>, after: Option<&str>) -> Vec<String> {
    let changes = between(before, after);
    let fields = changes.iter().map(|it| match (it.before, it.after) {
        (None, after) => format!(
            "{}: {}",
            it.name,
            cut(after.unwrap_or_default(), MAX_VALUE_CHARS)
        ),
        (Some(old), new) => {
            let [old, new] = from_first_difference(old, new.unwrap_or("(none)"));
            format!("{}: {old} -> {new}", it.name)
        }
    });
    match (before, after) {
        (Some(_), None) => vec!["removed".into()],
        (None, Some(_)) => std::iter::once("created".into()).chain(fields).collect(),
        _ if changes.is_empty() => vec!["no change".into()],
        _ => fields.collect(),
    }
}

/// Cuts long values so that the place where they differ is still in view.
fn from_first_difference(old: &str, new: &str) -> [String; 2] {
    let shared = old
        .chars()
        .zip(new.chars())
        .take_while(|(a, b)| a == b)
        .count();
    let skip = shared.saturating_sub(MAX_VALUE_CHARS / 2);
    [old, new].map(|text| {
        let rest = cut(&String::from_iter(text.chars().skip(skip)), MAX_VALUE_CHARS);
        if skip > 0 { format!("...{rest}") } else { rest }
    })
}

/// `{"FIELD":{"before":…,"after":…}}`. The values are spliced in, so that numbers keep their digits.
pub(crate) fn to_json(changes: &[FieldChange<'_>]) -> String {
    let members = changes.iter().map(|it| {
        let [before, after] = [it.before, it.after].map(|it| it.unwrap_or("null"));
        format!(
            r#"{}:{{"before":{before},"after":{after}}}"#,
            json!(it.name)
        )
    });
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_a_long_list_that_grew_is_in_view() {
        let list = |last| format!(r#"{{"same":1,"skus":[{}{last}]}}"#, r#""mug","#.repeat(500));
        let (before, after) = (list(r#""cup""#), list(r#""cup","pot""#));
        let [phrase] = &describe(Some(&before), Some(&after))[..] else {
            panic!("one field has changed");
        };
        assert!(
            phrase.starts_with("skus: ...") && phrase.ends_with(r#""cup","pot"]"#),
            "{phrase}"
        );
    }
}
