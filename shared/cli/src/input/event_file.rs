//! A whole event file, checked before anything is written.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use foldstream_log::{Commit, EntityId, Event, EventLog, MemoryLog, Sequence, Transaction};

use super::events::InputEvent;
use super::json::{Located, Values};
use super::{Input, LineError};
use crate::error;

/// Events are sized as if at this sequence, since its digits count and it is not yet known.
const LONGEST_SEQUENCE: Sequence = Sequence::new(i64::MAX - 1);

/// A file's events, each checked as far as it can be without the log.
///
/// Only where they stand is kept, and they are read again as they are needed. Read once and for all,
/// tiny events would take several times the file's size.
pub(crate) struct EventFile<'a> {
    input: &'a Input,
    places: Vec<Place>,
    pub streams: usize,
}

/// A file has 256 MiB at most, so all of these are small.
#[derive(Clone, Copy)]
struct Place {
    offset: u32,
    line: u32,
    stream: u32,
}

/// What has been seen of a file's streams, which are numbered as they appear.
#[derive(Default)]
struct Streams {
    hasher: RandomState,
    /// By 96 bits of a keyed hash of the id, which take less room than the id does.
    numbers: HashMap<[u32; 3], u32>,
    /// Each one's first event, and a hash of its entity type.
    firsts: Vec<(u32, u32)>,
    /// The line of the event that seals it.
    seals: HashMap<usize, usize>,
}

impl Streams {
    fn hash(&self, part: u8, text: &str) -> u32 {
        self.hasher.hash_one((part, text)) as u32
    }

    /// Gives the entry its stream's number. If its entity type is not the stream's, gives the index
    /// of the stream's first event.
    fn take(&mut self, entry: &mut InputEvent, index: usize) -> Option<usize> {
        let key = [0, 1, 2].map(|part| self.hash(part, entry.entity_id.as_str()));
        let entity_type = self.hash(0, &entry.entity_type);
        entry.stream = *self.numbers.entry(key).or_insert(self.firsts.len() as u32) as usize;
        if entry.stream == self.firsts.len() {
            self.firsts.push((index as u32, entity_type));
        }
        let (first, known) = self.firsts[entry.stream];
        (known != entity_type).then_some(first as usize)
    }
}

impl<'a> EventFile<'a> {
    pub fn parse(input: &'a Input) -> error::Result<Self> {
        Self::parse_with(input, |_, _| Ok(()))
    }

    /// `vet` is shown each event with its line, and may refuse it.
    pub fn parse_with(
        input: &'a Input,
        mut vet: impl FnMut(usize, &Event) -> Result<(), String>,
    ) -> error::Result<Self> {
        let mut file = Self {
            input,
            places: Vec::new(),
            streams: 0,
        };
        let (mut streams, stamp) = (Streams::default(), MemoryLog::new().stamp());
        let read = Values::new(&input.text).each_item(|Located { offset, line, json }| {
            // The stand-in for its sequence would only puzzle the reader.
            let fault = |cause: String| {
                LineError::new(
                    line,
                    cause.replace(&format!("event {LONGEST_SEQUENCE}"), "the event"),
                )
            };
            let mut entry = InputEvent::read(line, &json).map_err(fault)?;
            if let Some(first) = streams.take(&mut entry, file.len()).map(|it| file.get(it)) {
                entry.check_type(&first.entity_type, &format!("on line {}", first.line))?;
            }
            if let Some(seal) = streams.seals.get(&entry.stream) {
                return Err(fault(format!(
                    "the event on line {seal} has sealed {:?}",
                    entry.entity_id.as_str()
                )));
            }
            let event = entry.at(LONGEST_SEQUENCE, &stamp);
            streams
                .seals
                .extend(event.seals_stream().then_some((entry.stream, line)));
            let valid = Transaction::from(commit(&entry.entity_id, vec![event.clone()])).validate();
            valid.map_err(|cause| fault(cause.to_string()))?;
            vet(line, &event).map_err(fault)?;
            let [offset, line, stream] = [offset, line, entry.stream].map(|it| it as u32);
            file.places.push(Place {
                offset,
                line,
                stream,
            });
            Ok(())
        });
        read.map_err(|fault| fault.in_file(&input.name))?;
        file.streams = streams.firsts.len();
        Ok(file)
    }

    pub fn name(&self) -> &str {
        &self.input.name
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn get(&self, index: usize) -> InputEvent {
        let Place {
            offset,
            line,
            stream,
        } = self.places[index];
        let value = Values::new(&self.input.text[offset as usize..]).next_value();
        let entry = value
            .ok()
            .flatten()
            .and_then(|it| InputEvent::read(line as usize, &it.json).ok());
        InputEvent {
            stream: stream as usize,
            ..entry.expect("the same text has been read before")
        }
    }

    /// The events from this index on.
    pub fn from(&self, start: usize) -> impl Iterator<Item = InputEvent> {
        (start..self.len()).map(|index| self.get(index))
    }

    /// Of those, the first of each stream.
    pub fn firsts_from(&self, start: usize) -> impl Iterator<Item = InputEvent> {
        let mut seen = vec![false; self.streams];
        let is_first = move |index: &usize| {
            !std::mem::replace(&mut seen[self.places[*index].stream as usize], true)
        };
        (start..self.len())
            .filter(is_first)
            .map(|index| self.get(index))
    }
}

/// A commit of these events, which seals their stream if the last one says so.
pub(crate) fn commit(stream: &EntityId, events: Vec<Event>) -> Commit {
    let seals = events.last().is_some_and(Event::seals_stream);
    let commit = Commit::new(stream, events);
    if seals { commit.seal() } else { commit }
}
