//! Reading rows, no more at a time than is safe to hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldstream_log::EntityId;

use super::Fold;
use super::input::{Input, InputFailure};
use super::step::RowsByKey;
use crate::Error;
use crate::catalog::Rider;
use crate::definition::Definition;
use crate::format::Fields;
use crate::format::outbox::Head;
use crate::format::row::{self, Row};
use crate::format::timers::Timers;
use crate::mutex::lock;
use crate::reason::Brief;
use crate::store::Key;
use crate::store::limits::MAX_ACTIONS;
use crate::store::reads::ReadSize;

impl Fold<'_> {
    /// Reads the first few of the `wanted` rows, which are distinct, and gives them with their weight.
    /// With them come their outbox heads, and the skips of the `streams` that go with that many rows.
    pub(crate) async fn read_rows<'s>(
        &self,
        wanted: &[(String, Key)],
        streams: impl Fn(usize) -> Vec<&'s EntityId> + Send,
    ) -> Result<(RowsByKey, usize), Error> {
        let (engine, wanted) = (self.pass.engine, &wanted[..wanted.len().min(MAX_ACTIONS)]);
        let locations: Vec<_> = wanted
            .iter()
            .map(|(_, location)| location.clone())
            .collect();
        let head =
            |(key, _): &(String, _)| engine.outbox_of(self.definition.row_id(key)).head_key();
        let rider = self.pass.rider();
        let catalog = rider.as_ref().map(Rider::key);
        let mut unread = Vec::new();
        let unread_for = &mut unread;
        let small = move |count| {
            let mut keys;
            (*unread_for, keys) = self.pass.unread_skips(streams(count));
            if self.definition.effects.is_some() {
                keys.extend(wanted[..count].iter().map(head));
            }
            keys.extend(catalog.clone());
            keys
        };
        let mut read = engine
            .reader()
            .first_few(&self.pass.rows_per_read, &locations, small)
            .await?;
        if let Some(rider) = rider {
            rider.arrive(read.small.pop().flatten());
        }
        let mut small = read.small.into_iter();
        self.pass.keep_skips(&unread, small.by_ref());
        let decode = |((key, location), item): (&(String, Key), _)| {
            let mut row = Row::audited(self.definition, key.clone(), location.clone(), item);
            match Head::decode(small.next().flatten().as_ref()) {
                Ok(head) => row.outbox = head,
                Err(error) => {
                    row.value = Err(format!(
                        "the outbox of row {:?} is damaged: {error}",
                        Brief(key)
                    ))
                }
            }
            // An earlier delivery may have stored effects and stopped before it sent them.
            if row.outbox.is_due(engine.now()) {
                lock(&self.pass.undrained).insert(key.clone());
            }
            (key.clone(), row)
        };
        let mut rows = wanted.iter().zip(read.large).map(decode).collect();
        self.read_earlier_timers(&mut rows).await?;
        Ok((rows, read.weight))
    }

    /// Takes no request, except while versions with timers stand side by side.
    async fn read_earlier_timers(&self, rows: &mut RowsByKey) -> Result<(), Error> {
        let (engine, own) = (self.pass.engine, self.definition);
        let versions = engine.application().projections.iter().map(|(_, it)| it);
        let is_earlier = |it: &&Arc<Definition>| {
            it.name == own.name
                && it.version < own.version
                && !it.timers.is_empty()
                && !own.timers.is_empty()
        };
        for earlier in Vec::from_iter(versions.filter(is_earlier)) {
            let locations = rows
                .keys()
                .map(|key| row::locate(earlier, key).map_err(Error::invalid));
            let (locations, size) = (
                locations.collect::<Result<Vec<_>, _>>()?,
                ReadSize::default(),
            );
            let (mut rest, mut rows) = (&locations[..], rows.values_mut());
            while !rest.is_empty() {
                let read = engine
                    .reader()
                    .first_few(&size, rest, |_| Vec::new())
                    .await?;
                rest = &rest[read.large.len()..];
                for (item, row) in read.large.iter().zip(rows.by_ref()) {
                    let timers = item.as_ref().and_then(|it| Timers::decode(Fields(it)).ok());
                    row.earlier_timers.take_over(&timers.unwrap_or_default());
                }
            }
        }
        Ok(())
    }

    /// Leaves in `rows` all those of the next event, and some that the events after it address.
    /// Gives the weight that was read, or fails the event if its own rows are too heavy to hold.
    pub(super) async fn read_for_step(
        &self,
        rows: &mut RowsByKey,
        inputs: &[Input],
    ) -> Result<Result<usize, InputFailure>, Error> {
        let lanes = inputs
            .iter()
            .enumerate()
            .filter_map(|(place, input)| Some((place, input.lane()?)));
        let events = lanes
            .flat_map(|(place, lane)| lane.unskipped_events().map(move |event| (place, event)));
        let (mut needed, mut missing, mut first) = (BTreeSet::new(), Vec::new(), None);
        for (place, event) in Vec::from_iter(events) {
            let reading = event.read(self.definition);
            let new: Vec<_> = reading
                .rows()
                .filter(|(key, _)| !needed.contains(*key))
                .collect();
            // Such an event fails without its rows.
            if reading.rows().count() >= MAX_ACTIONS {
                continue;
            } else if needed.len() + new.len() >= MAX_ACTIONS {
                break;
            }
            needed.extend(new.iter().map(|(key, _)| (*key).clone()));
            let unread = new.into_iter().filter(|(key, _)| !rows.contains_key(*key));
            missing.extend(unread.map(|(key, location)| (key.clone(), location.clone())));
            first.get_or_insert((place, event.sequence(), missing.len()));
        }
        rows.retain(|key, _| needed.contains(key));
        let Some((place, sequence, own)) = first else {
            return Ok(Ok(0));
        };
        let (mut count, mut weight) = (0, 0);
        while count < own.max(1).min(missing.len()) {
            if weight > self.pass.engine.memory / 3 {
                rows.clear();
                let reason = "the event's rows are too large to be held together; give the function more memory";
                return Ok(Err((place, sequence, reason.to_owned())));
            }
            let (read, added) = self.read_rows(&missing[count..], |_| Vec::new()).await?;
            (count, weight) = (count + read.len(), weight + added);
            rows.extend(read);
        }
        Ok(Ok(weight))
    }
}
