//! Delivered events that concern a version which this build lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldstream_log::Sequence;

use super::record::ROWS;
use super::{Build, Fact, Reading, Risk};
use crate::definition::check_time;
use crate::follower::Follower;
use crate::format::catalog::{ANY_TYPE, Entry, VersionState};
use crate::format::checkpoint::Checkpoint;
use crate::format::marks::Mark;
use crate::format::{keys, row};
use crate::pass::{Pass, SharedEvent};
use crate::store::Key;
use crate::store::reads::ReadSize;
use crate::{Engine, Error, Feed};

type Events = Vec<Arc<SharedEvent>>;

fn folds(entry: &Entry, shared: &SharedEvent) -> bool {
    let facts = entry.sources.get(&shared.event.entity_type);
    facts.is_some_and(|it| {
        it.folded.contains(&shared.event.event_type) || it.folded.contains(ANY_TYPE)
    })
}

/// For each absent version, the events whose effects it owes; and what else must be recorded.
fn concerns<'a>(
    engine: &Engine,
    build: &Build,
    reading: &'a Reading,
    feed: Feed,
    events: &[Arc<SharedEvent>],
) -> (Vec<(&'a Entry, Events)>, BTreeSet<Fact>) {
    let (mut owed, mut facts) = (Vec::new(), BTreeSet::new());
    // A build that is refused as another application's may yet have replaced that one's functions.
    let is_stranger = reading.lineage.versions.is_empty() && !build.versions.is_empty();
    let replaced = reading.others.applications.iter().filter(|_| is_stranger);
    let entries = replaced
        .chain([&reading.lineage])
        .flat_map(|it| &it.versions);
    let absent = entries.filter(|it| build.get(it).is_none());
    for entry in absent.filter(|it| it.from_queue == (feed == Feed::Subscriber)) {
        let is_waived = entry.waived || build.accepts(&entry.consumer(), Risk::Removal);
        let is_owed = |it: &Arc<SharedEvent>| {
            // A delivered event whose time cannot be read is most likely a new one.
            let time = check_time(&it.event).map_or(Some(reading.at), |()| it.event.time());
            !is_waived
                && ((time >= engine.live_from && entry.holds.contains(time))
                    || entry.may_owe_timer(time))
        };
        let is_missed = events
            .iter()
            .any(|it| entry.sources.contains_key(&it.event.entity_type));
        let own = events.iter().filter(|it| folds(entry, it) && is_owed(it));
        let own: Events = own.cloned().collect();
        let is_recorded = entry
            .unfilled
            .get(ROWS)
            .is_some_and(|since| *since >= reading.at);
        if is_missed && !is_stranger && entry.state == VersionState::Live && !is_recorded {
            facts.insert(Fact::Missed(entry.consumer()));
        }
        if !own.is_empty() {
            owed.push((entry, own));
        }
    }
    (owed, facts)
}

impl<'a> Follower<'a> {
    /// Fails `events` in the name of each absent version that has yet to cause their effects. Once
    /// those passes have stored their notes, any build that has the version catches it up.
    pub(crate) async fn stand_in(
        &self,
        feed: Feed,
        events: &[Arc<SharedEvent>],
    ) -> Result<Vec<Pass<'a>>, Error> {
        let (engine, build) = (self.engine, &self.engine.catalog.build);
        let ((), reading) = engine
            .decide(|reading| ((), concerns(engine, build, reading, feed, events).1))
            .await?;
        let mut passes = Vec::new();
        for (entry, events) in concerns(engine, build, &reading, feed, events).0 {
            let pass = self.pass(entry.consumer());
            for event in unhandled(engine, entry, events).await? {
                let reason = "this version owes the event's effects, and the build that got the event lacks it; deploy one that has it";
                pass.fail(event.stream(), event.sequence(), reason.to_owned());
                pass.park_on_failure(event.stream(), event.sequence());
            }
            passes.push(pass);
        }
        Ok(passes)
    }
}

/// Leaves out the redeliveries. Without the version's code its rows are not known, so they are taken
/// to have the keys of another version's, or else the stream's id. A wrong guess only costs a note.
async fn unhandled(engine: &Engine, entry: &Entry, mut events: Events) -> Result<Events, Error> {
    let definitions = engine.application().projections.iter().map(|(_, it)| it);
    let siblings: Vec<_> = definitions.filter(|it| it.name == entry.name).collect();
    let places = |event: &SharedEvent| {
        let mut rows = BTreeSet::from([event.stream().to_string()]);
        for sibling in &siblings {
            rows.extend(event.read(sibling).rows().map(|(key, _)| key.clone()));
        }
        let rows = rows
            .into_iter()
            .map(|key| keys::key(keys::row_partition(&entry.name, entry.version, &key), "row"));
        Vec::from_iter(rows.chain([Checkpoint::key(&entry.consumer(), event.stream())]))
    };
    let mut readers = BTreeMap::<Key, Vec<usize>>::new();
    for (place, event) in events.iter().enumerate() {
        places(event)
            .into_iter()
            .for_each(|key| readers.entry(key).or_default().push(place));
    }
    let (keys, size) = (Vec::from_iter(readers.keys().cloned()), ReadSize::default());
    // For each event, the lowest checkpoint among the items that have one for its stream.
    let (mut reached, mut done) = (BTreeMap::<usize, Sequence>::new(), 0);
    while done < keys.len() {
        let read = engine
            .reader()
            .first_few(&size, &keys[done..], |_| Vec::new())
            .await?;
        for (key, item) in keys[done..].iter().zip(&read.large) {
            for &place in &readers[key] {
                let stream = events[place].stream();
                let checkpoint = item.as_ref().and_then(|item| match keys::sort_text(key) {
                    "row" => row::listed_checkpoint(item, stream),
                    _ => Checkpoint::decode(Some(item))
                        .ok()
                        .map(|it| (it.sequence, it.marks)),
                });
                if let Some((mut checkpoint, marks)) = checkpoint {
                    let delivered = Mark::of(&events[place].event);
                    if marks.list.iter().any(|it| it.contradicts(&delivered)) {
                        checkpoint = Sequence::ZERO;
                    }
                    reached
                        .entry(place)
                        .and_modify(|it| *it = checkpoint.min(*it))
                        .or_insert(checkpoint);
                }
            }
        }
        done += read.large.len();
    }
    let mut places = 0..;
    events.retain(|event| {
        places
            .next()
            .and_then(|place| reached.get(&place))
            .is_none_or(|it| *it < event.sequence())
    });
    Ok(events)
}
