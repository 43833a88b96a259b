//! The tables: their names, which are spliced into SQL, and their definitions.

use crate::{Details, Error};

/// With these, the longest derived name, its `_pkey` included, fits PostgreSQL's 63 bytes.
const MAX_EVENTS_NAME: usize = 34;
const MAX_SNAPSHOTS_NAME: usize = 58;

/// Sets the derived names apart from any that a user can choose.
const INFIX: &str = "__evt_";

/// The key words that PostgreSQL does not take as an unquoted table name.
const RESERVED_WORDS: &str = "all analyse analyze and any array as asc asymmetric authorization \
    binary both case cast check collate collation column concurrently constraint create cross \
    current_catalog current_date current_role current_schema current_time current_timestamp \
    current_user default deferrable desc distinct do else end except false fetch for foreign \
    freeze from full grant group having ilike in initially inner intersect into is isnull join \
    lateral leading left like limit localtime localtimestamp natural not notnull null offset on \
    only or order outer overlaps placing primary references returning right select session_user \
    similar some symmetric system_user table tablesample then to trailing true union unique user \
    using variadic verbose when where window with";

/// The head of a sealed stream. No commit can follow it, and the column takes nothing below 1.
pub(super) const SEALED_HEAD: i64 = i64::MAX;

/// Names that are safe to use unquoted.
pub(super) struct Tables {
    pub(super) events: String,
    pub(super) snapshots: String,
    pub(super) heads: String,
    pub(super) features: String,
    pub(super) rebuild_lock: String,
    pub(super) rebuild_generation: String,
    pub(super) markers: String,
    pub(super) erasures: String,
    /// The relay's queue. Its other objects have this name with a suffix.
    pub(super) relay: String,
}

fn checked(name: &str, limit: usize) -> Result<String, Error> {
    let bytes = name.len();
    if !(1..=limit).contains(&bytes) {
        let message = format!("this table's name takes 1 to {limit} bytes, and it has {bytes}");
        return Err(Error::argument(message).with_details(Details::Length { bytes, limit }));
    }
    let folded = name.to_ascii_lowercase();
    let why = if !name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        "use only ASCII letters, digits and underscores"
    } else if name.starts_with(|c: char| c.is_ascii_digit()) {
        "it starts with a digit"
    } else if folded.contains(INFIX) {
        "`__evt_` is kept for the log's own tables"
    } else if RESERVED_WORDS.split(' ').any(|word| word == folded) {
        "it is a reserved word"
    } else {
        return Ok(folded);
    };
    Err(Error::argument(format!(
        "{name:?} cannot name a table: {why}"
    )))
}

impl Tables {
    pub(super) fn new(events: &str, snapshots: &str) -> Result<Self, Error> {
        let events = checked(events, MAX_EVENTS_NAME)?;
        let snapshots = checked(snapshots, MAX_SNAPSHOTS_NAME)?;
        let takes = |a: &str, b: &str| a == b || a.strip_suffix("_pkey") == Some(b);
        if takes(&events, &snapshots) || takes(&snapshots, &events) {
            let message =
                format!("tables {events:?} and {snapshots:?}, or their keys, share a name");
            return Err(Error::argument(message));
        }
        let derived = |suffix| format!("{events}{INFIX}{suffix}");
        Ok(Self {
            heads: derived("stream_heads"),
            features: derived("features"),
            rebuild_lock: derived("rebuild_lock"),
            rebuild_generation: derived("rebuild_generation"),
            markers: derived("fs_markers"),
            erasures: derived("fs_erasures"),
            relay: derived("fs_relay"),
            events,
            snapshots,
        })
    }

    /// An expression for the head that the events and the snapshot of the stream `id` imply.
    pub(super) fn derived_head(&self, id: &str) -> String {
        let Self {
            events, snapshots, ..
        } = self;
        format!(
            "greatest(0, (SELECT max(sequence) FROM {events} WHERE entity_id = {id}),
                         (SELECT event_sequence FROM {snapshots} WHERE entity_id = {id}))"
        )
    }

    /// An expression for the last sequence of the stream in the row `heads` of that table.
    pub(super) fn last_sequence(&self) -> String {
        let derived = self.derived_head("heads.entity_id");
        format!("CASE WHEN heads.head = {SEALED_HEAD} THEN {derived} ELSE heads.head END")
    }

    pub(super) fn marker_definitions(&self) -> String {
        let markers = &self.markers;
        format!(
            "CREATE TABLE {markers} (
                 entity_id text NOT NULL,
                 command_id text NOT NULL,
                 sequence bigint NOT NULL,
                 expires_at timestamptz,
                 fingerprint text,
                 PRIMARY KEY (entity_id, command_id));
             CREATE INDEX {markers}_expiry ON {markers} (entity_id, expires_at)
                 WHERE expires_at IS NOT NULL"
        )
    }

    pub(super) fn definitions(&self) -> String {
        let Self {
            events,
            snapshots,
            heads,
            features,
            rebuild_lock,
            rebuild_generation,
            ..
        } = self;
        format!(
            "CREATE TABLE IF NOT EXISTS {events} (
                 entity_id text NOT NULL,
                 sequence bigint NOT NULL,
                 event_id text NOT NULL,
                 event_type text NOT NULL,
                 version bigint NOT NULL,
                 entity_type text NOT NULL,
                 payload bytea NOT NULL,
                 metadata jsonb NOT NULL DEFAULT '{{}}',
                 created_at timestamptz NOT NULL DEFAULT now(),
                 PRIMARY KEY (entity_id, sequence));
             CREATE INDEX IF NOT EXISTS {events}{INFIX}entity_type_idx ON {events} (entity_type);
             CREATE TABLE IF NOT EXISTS {snapshots} (
                 entity_id text PRIMARY KEY,
                 entity_type text NOT NULL,
                 sequence bigint NOT NULL,
                 event_sequence bigint NOT NULL,
                 payload bytea NOT NULL,
                 updated_at timestamptz NOT NULL DEFAULT now());
             CREATE TABLE IF NOT EXISTS {heads} (
                 entity_id text PRIMARY KEY,
                 entity_type text NOT NULL,
                 head bigint NOT NULL CHECK (head >= 1));
             CREATE TABLE IF NOT EXISTS {features} (
                 id integer PRIMARY KEY,
                 version bigint NOT NULL,
                 features text NOT NULL,
                 history_dependent text NOT NULL DEFAULT '[]',
                 retention text NOT NULL DEFAULT '[]');
             CREATE TABLE IF NOT EXISTS {rebuild_lock} (
                 id integer PRIMARY KEY,
                 owner text NOT NULL,
                 generation bigint NOT NULL,
                 lease_expires_at timestamptz NOT NULL);
             CREATE TABLE IF NOT EXISTS {rebuild_generation} (
                 id integer PRIMARY KEY,
                 value bigint NOT NULL,
                 force_released boolean NOT NULL DEFAULT false)"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsafe_and_clashing_names_are_refused() {
        let (long_events, long_snapshots) = ("e".repeat(35), "s".repeat(59));
        for (events, snapshots, why) in [
            ("", "s", "it has 0"),
            (&long_events, "s", "1 to 34 bytes, and it has 35"),
            ("e", &long_snapshots, "1 to 58 bytes, and it has 59"),
            ("e; select 1", "s", "only ASCII"),
            ("public.e", "s", "only ASCII"),
            ("é", "s", "only ASCII"),
            ("1e", "s", "digit"),
            ("e", "e__EVT_features", "own tables"),
            ("Order", "s", "reserved word"),
            ("e", "with", "reserved word"),
            ("e", "E", "share a name"),
            ("e", "e_pkey", "share a name"),
            ("s_pkey", "s", "share a name"),
        ] {
            let error = Tables::new(events, snapshots).err().expect(events);
            assert!(error.to_string().contains(why), "{error}");
        }
    }

    #[test]
    fn the_longest_names_are_folded_and_still_fit() {
        let tables = Tables::new(&"E".repeat(34), &"s".repeat(58)).unwrap();
        assert_eq!(tables.events, "e".repeat(34));
        assert_eq!(format!("{}_pkey", tables.rebuild_generation).len(), 63);
    }
}
