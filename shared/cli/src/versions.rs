//! What `status` and `doctor` say of the catalog, and of a log that has gone back.

use std::collections::BTreeSet;

use foldstream_projection::{Rewound, Version, VersionState};

use crate::output::count;

pub(crate) fn state(version: &Version) -> &'static str {
    match version.state {
        VersionState::Live => "live",
        VersionState::Dropped => "dropped",
        _ => "retired",
    }
}

pub(crate) fn windows(version: &Version) -> Vec<String> {
    version.windows.iter().map(ToString::to_string).collect()
}

/// `None` if it causes no effects.
pub(crate) fn describe_windows(version: &Version) -> Option<String> {
    (!version.windows.is_empty()).then(|| format!("effects for {}", windows(version).join(" and ")))
}

pub(crate) fn describe_unfilled(version: &Version) -> Option<String> {
    (!version.unfilled.is_empty()).then(|| {
        format!(
            "{}; run `backfill {}`",
            version.unfilled.join(", and "),
            version.projection
        )
    })
}

pub(crate) fn describe_foreign(found: &[Rewound]) -> Option<String> {
    let Rewound {
        consumer, stream, ..
    } = found.iter().find(|it| it.is_foreign)?;
    Some(format!(
        "the log has none of the streams of {consumer}, such as {:?}; if it is the right log, give `rewind` their ids",
        stream.as_str()
    ))
}

pub(crate) fn describe_rewound(found: &[Rewound]) -> Option<String> {
    let found: Vec<_> = found.iter().filter(|it| !it.is_foreign).collect();
    let Rewound {
        consumer,
        stream,
        kept,
        lost,
        ..
    } = found.first()?;
    let streams = BTreeSet::from_iter(found.iter().map(|it| &it.stream)).len();
    Some(format!(
        "the log has gone back in {}: {consumer} has had {:?} through {lost}, and the log agrees only through {kept}; see `rewind`",
        count(streams, "stream"),
        stream.as_str(),
    ))
}
