//! Whose records are whose, when key spaces share a table and so its stream.

use std::collections::BTreeMap;
#[cfg(feature = "runtime")]
use std::collections::BTreeSet;

#[cfg(feature = "runtime")]
use foldstream_log::{DynamoLog, KeySpace};
#[cfg(feature = "runtime")]
use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;

use crate::trigger::Record;
#[cfg(feature = "runtime")]
use crate::{Error, Wiring, error::describe};

#[cfg(feature = "runtime")]
const LOOKUPS_AT_ONCE: usize = 32;

/// The key space that a function serves. With none, it takes every record.
#[derive(Default)]
pub(crate) struct Tenancy {
    #[cfg(feature = "runtime")]
    home: Option<Home>,
}

#[cfg(feature = "runtime")]
struct Home {
    space: KeySpace,
    /// `None` if the function knows its prefix and no table, and so cannot follow a rekey.
    sdk: Option<aws_config::SdkConfig>,
}

/// By a record's place: `Ok` if it is another key space's, or else why that is not known.
pub(crate) type Strangers = BTreeMap<usize, Result<(), String>>;

impl Tenancy {
    #[cfg(feature = "runtime")]
    pub(crate) fn new(wiring: &Wiring) -> Result<Self, Error> {
        let is_set = |name| wiring.config().get(name).is_some();
        let home = if is_set("EVENTS_DATABASE_URL") || is_set("EVENTS_TABLE") {
            let sdk = Some(wiring.sdk().clone());
            wiring.key_space()?.map(|space| Home { space, sdk })
        } else if is_set("EVENTS_KEY_PREFIX") {
            Some(Home {
                space: wiring.space_in(String::new())?,
                sdk: None,
            })
        } else {
            None
        };
        Ok(Self { home })
    }

    #[cfg(not(feature = "runtime"))]
    pub(crate) async fn strangers(&self, _: &[Record<'_>], _: Instant) -> Strangers {
        Strangers::new()
    }

    /// The records that are not this function's. One with another prefix still is, if a rekey has
    /// moved its stream between the two, and that takes reads for each such stream.
    #[cfg(feature = "runtime")]
    pub(crate) async fn strangers(&self, records: &[Record<'_>], deadline: Instant) -> Strangers {
        let Some(Home { space, sdk }) = &self.home else {
            return Strangers::new();
        };
        let keys = records.iter().map(|it| it.key()).enumerate();
        let keys = Vec::from_iter(
            keys.filter_map(|(place, key)| Some((place, key.filter(|it| !space.has_key(it))?))),
        );
        let Some(sdk) = sdk.as_ref().filter(|_| !keys.is_empty()) else {
            return keys.iter().map(|(place, _)| (*place, Ok(()))).collect();
        };
        let log = &DynamoLog::in_space(aws_sdk_dynamodb::Client::new(sdk), space.clone());
        let look_up = |key| {
            async move {
                let is_ours = match tokio::time::timeout_at(deadline, log.owns_key(key)).await {
                    Ok(is_ours) => is_ours.map_err(|error| describe(&error)),
                    Err(_) => Err("time ran out".to_owned()),
                };
                (key, is_ours)
            }
            .boxed()
        };
        let distinct = BTreeSet::from_iter(keys.iter().map(|(_, key)| *key));
        let lookups = stream::iter(Vec::from_iter(distinct.into_iter().map(look_up)));
        let owned: BTreeMap<_, _> = lookups.buffer_unordered(LOOKUPS_AT_ONCE).collect().await;
        let verdict = |(place, key)| match &owned[key] {
            Ok(is_ours) => (!is_ours).then_some((place, Ok(()))),
            Err(cause) => Some((
                place,
                Err(format!(
                    "a record has another key prefix, and it takes dynamodb:GetItem on the log to tell whose it is: {cause}"
                )),
            )),
        };
        keys.into_iter().filter_map(verdict).collect()
    }
}
