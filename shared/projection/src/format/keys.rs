//! Key text.

use std::fmt::Write as _;

use sha2::{Digest, Sha256};

use crate::store::{Key, KeyValue};

pub(crate) const PARTITION: &str = "pk";
pub(crate) const SORT: &str = "sk";

/// A longer part is hashed. Two such parts and the fixed text fit a partition key of 2,048 bytes,
/// so that every stream the log accepts can have a checkpoint and a note.
const MAX_PART_BYTES: usize = 900;

/// One part of a key, in which `#` cannot occur. Escaping never yields `%H`, so a hashed part
/// cannot meet a plain one.
pub(crate) fn part(text: &str) -> String {
    let escaped = text.replace('%', "%25").replace('#', "%23");
    if escaped.len() <= MAX_PART_BYTES {
        escaped
    } else {
        format!("%H{}", hex(&Sha256::digest(text)))
    }
}

/// A hash of several texts that tells where each one ends.
pub(crate) fn digest(parts: &[&str]) -> [u8; 32] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .fold(String::with_capacity(bytes.len() * 2), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
}

pub(crate) fn key(partition: String, sort: impl Into<KeyValue>) -> Key {
    Key::new(PARTITION, partition).sort(SORT, sort)
}

/// The sort key's text, which says what kind of item it is.
pub(crate) fn sort_text(key: &Key) -> &str {
    match &key.sort {
        Some((_, KeyValue::Text(text))) => text,
        _ => "",
    }
}

/// The text that [`part`] was given, unless it was hashed.
pub(crate) fn unescaped(part: &str) -> Option<String> {
    (!part.starts_with("%H")).then(|| part.replace("%23", "#").replace("%25", "%"))
}

/// The partition of a row, its outbox head and its effects.
pub(crate) fn row_partition(projection: &str, version: u32, row: &str) -> String {
    format!("row#{}#{version}#{}", part(projection), part(row))
}

/// The partition of a consumer's checkpoint, note and skips for one stream.
pub(crate) fn stream_partition(
    consumer: &crate::Consumer,
    stream: &foldstream_log::EntityId,
) -> String {
    let stream = part(stream.as_str());
    match consumer {
        crate::Consumer::Projection { name, version } => {
            format!("stream#{}#{version}#{stream}", part(name))
        }
        crate::Consumer::Publisher { destination } => {
            format!("publish#{}#{stream}", part(destination))
        }
    }
}

/// The projection and version that a row's or a stream's partition belongs to.
pub(crate) fn version_of(partition: &str) -> Option<(String, u32)> {
    let mut parts = partition.split('#');
    parts
        .next()
        .filter(|kind| ["row", "stream"].contains(kind))?;
    Some((unescaped(parts.next()?)?, parts.next()?.parse().ok()?))
}

pub(crate) fn index_partition(projection: &str, version: u32, index: &str, value: &str) -> String {
    format!(
        "{}#{version}#{}#{}",
        part(projection),
        part(index),
        part(value)
    )
}

/// Not escaped, so that it sorts as the user's text does; prefixed, since a key cannot be empty.
pub(crate) fn index_sort(value: &str) -> String {
    format!("#{value}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Consumer;

    #[test]
    fn key_text_is_frozen() {
        assert_eq!(
            row_partition("open-orders", 1, "a#b%23"),
            "row#open-orders#1#a%23b%2523"
        );
        assert_eq!(
            index_partition("open-orders", 2, "by-customer", "c#1"),
            "open-orders#2#by-customer#c%231"
        );
        let projection = Consumer::Projection {
            name: "sales".into(),
            version: 3,
        };
        assert_eq!(
            stream_partition(&projection, &"é#".into()),
            "stream#sales#3#é%23"
        );
        let publisher = Consumer::Publisher {
            destination: "arn:aws:sns:r:1:t.fifo".into(),
        };
        assert_eq!(
            stream_partition(&publisher, &"o".into()),
            "publish#arn:aws:sns:r:1:t.fifo#o"
        );
        assert_eq!(
            part(&"a".repeat(1_000)),
            "%H41edece42d63e8d9bf515a9ba6932e1c20cbc9f5a5d134645adb5db1b9737ea3"
        );
    }

    #[test]
    fn no_two_rows_share_a_key() {
        let texts = ["", "1", "#", "%", "%23", "1#", "#1", "1#1", "%H"];
        let mut keys = std::collections::BTreeSet::new();
        for (name, version, row) in texts
            .iter()
            .flat_map(|n| [1, 11].map(|v| texts.map(|r| (n, v, r))))
            .flatten()
        {
            assert!(
                keys.insert(row_partition(name, version, row)),
                "{name} {version} {row}"
            );
        }
    }

    #[test]
    fn the_longest_names_fit_a_partition_key() {
        let destination = "d".repeat(MAX_PART_BYTES);
        for stream in ["s".repeat(MAX_PART_BYTES), "#".repeat(2_048)] {
            let consumer = Consumer::Publisher {
                destination: destination.clone(),
            };
            assert!(stream_partition(&consumer, &stream.into()).len() <= 2_048);
        }
    }
}
